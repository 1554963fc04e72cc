"""Qwen2 and Qwen2.5."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.models.config import Config, read_sliding_layers, read_window
from infiniops_jax.models.llama import Llama, read_plain_config


class Qwen2(Llama):
    """Llama with biases on q, k and v, which no key of the config announces."""

    architectures = ("Qwen2ForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    }

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        config = replace(read_plain_config(raw, max_model_len), qkv_bias=True)
        if not raw.flag("use_sliding_window"):  # Published configs give a `sliding_window` that is not used.
            return config
        first = raw.integer("max_window_layers", 28, allow_zero=True)
        sliding = read_sliding_layers(raw, config.layers, by_default=lambda index: index >= first)
        window = read_window(raw, config)
        return replace(config, windows=tuple(window if slides else None for slides in sliding))
