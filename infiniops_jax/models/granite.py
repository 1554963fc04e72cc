"""Granite 3's dense models."""

from dataclasses import replace
from typing import ClassVar

import jax

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.models.config import Config
from infiniops_jax.models.llama import Llama
from infiniops_jax.models.parameters import Weights


class Granite(Llama):
    """Llama with constant factors on the embeddings, attention's scores, each branch and the logits."""

    architectures: ClassVar[tuple[str, ...]] = ("GraniteForCausalLM",)

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        return replace(
            super().read_config(raw, max_model_len),
            embedding_scale=raw.number("embedding_multiplier", 1),
            softmax_scale=raw.number("attention_multiplier", 1),
            residual_scale=raw.number("residual_multiplier", 1),
            logit_divisor=raw.number("logits_scaling", 1),
        )

    def logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:
        return super().logits(weights, hidden) / self.config.logit_divisor
