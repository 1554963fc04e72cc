"""Qwen3's mixtures of experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.models.config import Config, read_experts, with_one_window
from infiniops_jax.models.llama import Llama, read_plain_config
from infiniops_jax.models.parameters import ExpertNames


class Qwen3Moe(Llama):
    """Qwen3 with experts in the place of the MLP, in the layers that the config does not keep dense."""

    architectures = ("Qwen3MoeForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
    }
    expert_names = ExpertNames.separate("mlp.gate", "mlp"), ExpertNames.stacked("mlp.gate", "mlp")

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        config, bias = read_plain_config(raw, max_model_len), raw.flag("attention_bias")
        if raw.flag("use_sliding_window"):
            config = with_one_window(raw, config)
        experts = read_experts(raw, 128, "moe_intermediate_size", raw.flag("norm_topk_prob"))
        listed, step = raw.value("mlp_only_layers", []), raw.integer("decoder_sparse_step", 1)
        if not isinstance(listed, list) or any(type(index) is not int for index in listed):
            raw.refuse("mlp_only_layers", "a list of integers")
        dense = frozenset(listed).union(index for index in range(config.layers) if (index + 1) % step)
        experts = replace(experts, dense_layers=dense)
        return replace(config, qkv_bias=bias, output_bias=bias, head_norms=True, experts=experts)
