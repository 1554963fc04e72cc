"""Granite 3's mixtures of experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.models.config import Config, read_experts
from infiniops_jax.models.granite import Granite
from infiniops_jax.models.parameters import ExpertNames

_BLOCK = "block_sparse_moe"


class GraniteMoe(Granite):
    """Granite with experts in the place of each MLP."""

    architectures = ("GraniteMoeForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {**Granite.defaults, "num_experts_per_tok": 2}
    expert_names = (
        ExpertNames(
            f"{_BLOCK}.router.layer", (f"{_BLOCK}.input_linear.weight",), f"{_BLOCK}.output_linear.weight"
        ),
        ExpertNames.stacked(f"{_BLOCK}.router", _BLOCK),
        # llm-compressor gives each expert these modules, beside either name of the router.
        ExpertNames.separate(f"{_BLOCK}.router.layer", _BLOCK),
        ExpertNames.separate(f"{_BLOCK}.router", _BLOCK),
    )

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        return replace(
            super().read_config(raw, max_model_len), experts=read_experts(raw, 8, "intermediate_size")
        )
