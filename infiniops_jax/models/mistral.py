"""Mistral, and Ministral 8B."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.models.config import Config, read_sliding_layers, read_window
from infiniops_jax.models.llama import Llama, read_plain_config


class Mistral(Llama):
    """Llama with a sliding window, on every layer unless `layer_types` says otherwise."""

    architectures = "MistralForCausalLM", "MinistralForCausalLM"
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,  # But a null means no window.
        "eos_token_id": 2,
    }

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        config = read_plain_config(raw, max_model_len)
        window = read_window(raw, config)
        sliding = read_sliding_layers(raw, config.layers, by_default=lambda _: True)
        return replace(config, windows=tuple(window if slides else None for slides in sliding))
