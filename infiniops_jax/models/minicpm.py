"""MiniCPM4, and the dense MiniCPM models before MiniCPM3."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.models.config import Config
from infiniops_jax.models.granite import Granite
from infiniops_jax.models.llama import read_plain_config


class MiniCPM(Granite):
    """Granite's diagram, with factors that follow from the model's depth and width."""

    architectures = ("MiniCPMForCausalLM",)
    # transformers has no MiniCPM. These are the defaults of the code that comes with its checkpoints.
    defaults: ClassVar[Mapping[str, Any]] = {**Granite.defaults, "tie_word_embeddings": True}

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        if raw.get("sparse_config"):
            raw.refuse("sparse_config", "absent, because sparse attention is not supported")
        if raw.get("num_experts"):
            raw.refuse("num_experts", "0, because a mixture of experts is not supported")
        config, bias = read_plain_config(raw, max_model_len), raw.flag("attention_bias")
        return replace(
            config,
            qkv_bias=bias,
            output_bias=bias,
            embedding_scale=raw.number("scale_emb", 1),
            residual_scale=raw.number("scale_depth", 1) / math.sqrt(config.layers),
            logit_divisor=config.hidden / raw.number("dim_model_base", 1),
        )
