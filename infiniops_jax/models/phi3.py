"""Phi-3, Phi-3.5 and Phi-4."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.models.config import Config, read_window
from infiniops_jax.models.llama import Llama, read_plain_config
from infiniops_jax.models.rope import rope_kind, rope_parameters


class Phi3(Llama):
    """Llama with fused tensors, one window for all layers, and RoPE on a head's first channels."""

    architectures = ("Phi3ForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 32000,
    }
    qkv_modules = ("self_attn.qkv_proj",)
    gate_up_modules = ("mlp.gate_up_proj",)

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        rope = rope_parameters(raw)
        if rope_kind(rope) == "yarn":  # Early checkpoints gave longrope this name.
            raw = Settings(raw, rope_scaling=rope | {"rope_type": "longrope"})
        config = read_plain_config(raw, max_model_len, partial_rope=True)
        return replace(config, windows=(read_window(raw, config),) * config.layers)
