"""Granite 3's dense models."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.engine.protocol import KV
from infiniops_jax.models.config import Config
from infiniops_jax.models.llama import Llama
from infiniops_jax.models.parameters import Weights


class Granite(Llama):
    """Llama with constant factors on the embeddings, attention's scores, each branch and the logits."""

    architectures = ("GraniteForCausalLM",)

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        return replace(
            super().read_config(raw, max_model_len),
            embedding_scale=raw.number("embedding_multiplier", 1),
            softmax_scale=raw.number("attention_multiplier", 1),
            residual_scale=raw.number("residual_multiplier", 1),
            logit_divisor=raw.number("logits_scaling", 1),
        )

    def forward(
        self, weights: Weights, tokens: jax.Array, positions: jax.Array, kv: KV
    ) -> tuple[jax.Array, KV]:
        config, tables = self.config, self.rope_tables(positions)
        x = _scaled(self.ops.embedding(tokens, weights.embedding), config.embedding_scale)
        for index, layer in enumerate(weights.layers):
            q, k, v = self.qkv(self.norm(x, layer.attention_norm), layer.qkv)
            q, k = self.rotate(q, k, tables[index])
            heads, kv = kv.attend(index, q, k, v, softmax_scale=config.softmax_scale)
            x += _scaled(self.attention_output(heads, layer.attention_out), config.residual_scale)

            branch = self.mlp(self.norm(x, layer.mlp_norm), layer.gate_up, layer.down, self.ops.silu_and_mul)
            x += _scaled(branch, config.residual_scale)
        return self.norm(x, weights.final_norm), kv

    def logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:
        return super().logits(weights, hidden) / self.config.logit_divisor


def _scaled(x: jax.Array, factor: float) -> jax.Array:
    """`x * factor` would first round the factor to 16 bits."""
    return (x.astype(jnp.float32) * factor).astype(x.dtype)
