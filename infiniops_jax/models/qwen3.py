"""Qwen3."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.models.config import Config
from infiniops_jax.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    """Llama with an RMSNorm of each head's query and key, and with Qwen2's sliding layers."""

    architectures = ("Qwen3ForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.defaults, "head_dim": 128}

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        bias = raw.flag("attention_bias")
        return replace(
            super().read_config(raw, max_model_len), qkv_bias=bias, output_bias=bias, head_norms=True
        )
