"""Mixtral."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.models.config import Config, read_experts, with_one_window
from infiniops_jax.models.llama import Llama, read_plain_config
from infiniops_jax.models.parameters import ExpertNames


class Mixtral(Llama):
    """Mistral with experts in the place of each MLP."""

    architectures = ("MixtralForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "eos_token_id": 2,
    }
    expert_names = (
        ExpertNames.separate("block_sparse_moe.gate", "block_sparse_moe", ("w1", "w3", "w2")),
        ExpertNames.stacked("mlp.gate", "mlp"),
        # llm-compressor gives each expert these modules, under either name of the block.
        ExpertNames.separate("block_sparse_moe.gate", "block_sparse_moe"),
        ExpertNames.separate("mlp.gate", "mlp"),
    )

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        config = with_one_window(raw, read_plain_config(raw, max_model_len))
        return replace(config, experts=read_experts(raw, 8, "intermediate_size"))
