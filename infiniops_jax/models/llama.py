"""Llama and Qwen3, in the public operators alone."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.protocol import KV, KVLayer
from infiniops_jax.models.config import Config
from infiniops_jax.models.sharding import local_config


class Linear(NamedTuple):
    weight: jax.Array  # [out, in]
    bias: jax.Array | None


class Layer(NamedTuple):
    attention_norm: jax.Array
    qkv: Linear
    q_norm: jax.Array | None
    k_norm: jax.Array | None
    attention_out: Linear
    mlp_norm: jax.Array
    gate_up: Linear
    down: Linear


class Weights(NamedTuple):
    embedding: jax.Array
    layers: list[Layer]
    final_norm: jax.Array
    head: jax.Array | None  # None if it is tied to the embedding.


@dataclass(frozen=True)
class Llama:
    config: Config
    ops: Operators
    axis: str | None = None  # Of the devices that each have some of the heads and of the MLP.

    @property
    def vocab_size(self) -> int:
        return self.config.vocabulary

    @property
    def context_length(self) -> int:
        return self.config.context

    @property
    def kv_layers(self) -> list[KVLayer]:
        return [KVLayer(self.config.kv_heads, self.config.head_size, each) for each in self.config.windows]

    def shard(self, weights: Weights, size: int, axis_name: str) -> tuple[Self, Any]:
        local = replace(self, config=local_config(self.config, size), axis=axis_name)
        return local, jax.tree.map(lambda array: array.sharding.spec, weights)

    def forward(
        self, weights: Weights, tokens: jax.Array, positions: jax.Array, kv: KV
    ) -> tuple[jax.Array, KV]:
        config, ops = self.config, self.ops

        def linear(x: jax.Array, layer: Linear) -> jax.Array:
            return ops.gemm(x, layer.weight, layer.bias, trans_b=True)

        def summed_linear(x: jax.Array, layer: Linear) -> jax.Array:
            if self.axis is None:
                return linear(x, layer)
            part = ops.gemm(x, layer.weight, trans_b=True, preferred_element_type=jnp.float32)
            whole = jax.lax.psum(part, self.axis)  # Rounded once, as on one device.
            return (whole if layer.bias is None else whole + layer.bias).astype(x.dtype)

        def add_and_norm(
            x: jax.Array, residual: jax.Array | None, weight: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            if residual is None:
                return ops.rms_norm(x, weight, config.epsilon), x
            return ops.fused_add_rms_norm(x, residual, weight, config.epsilon)

        # The table has a row for each token, so a long context costs nothing.
        table, rows = config.rope.table(positions), np.arange(len(tokens), dtype=np.int32)
        x, residual = ops.embedding(tokens, weights.embedding), None
        for index, layer in enumerate(weights.layers):
            x, residual = add_and_norm(x, residual, layer.attention_norm)
            heads = linear(x, layer.qkv).reshape(len(x), -1, config.head_size)
            q, k, v = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
            if config.head_norms:
                q = ops.rms_norm(q, layer.q_norm, config.epsilon)
                k = ops.rms_norm(k, layer.k_norm, config.epsilon)
            q, k = ops.rotary_embedding(rows, q, k, config.head_size, table, is_neox=True)
            x, kv = kv.attend(index, q, k, v)
            x = summed_linear(x.reshape(len(x), -1), layer.attention_out)
            x, residual = add_and_norm(x, residual, layer.mlp_norm)
            x = summed_linear(ops.silu_and_mul(linear(x, layer.gate_up)), layer.down)
        return add_and_norm(x, residual, weights.final_norm)[0], kv

    def logits(self, weights: Weights, hidden: jax.Array) -> jax.Array:
        head = weights.embedding if weights.head is None else weights.head
        return self.ops.gemm(hidden, head, trans_b=True, preferred_element_type=jnp.float32)
