"""Llama and Qwen3, in the public operators alone."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import infiniops_jax
from infiniops_jax.engine.devices import provider_for
from infiniops_jax.models.config import Config

Cache = tuple[jax.Array, jax.Array]  # One layer's K and V: [pages, page_size, kv_heads, head_size].
Window = tuple[int, int]

_FORMATS = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}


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
    angles: jax.Array | None  # The RoPE table. The runner builds it, as far as its KV pool reaches.
    layers: list[Layer]
    final_norm: jax.Array
    head: jax.Array


@dataclass(frozen=True)
class Operators:
    """The public operators, on one implementation where it has them."""

    implementation: str | None
    axis: str | None = None  # Of the devices that each have some of the heads and of the MLP.

    def __getattr__(self, name: str) -> Any:
        return partial(getattr(infiniops_jax, name), implementation=provider_for(name, self.implementation))


class Prefill(NamedTuple):
    """Pieces of prompts and single new tokens, packed end to end."""

    tokens: jax.Array
    positions: jax.Array
    slots: jax.Array
    query_bounds: jax.Array
    key_bounds: jax.Array
    last_tokens: jax.Array  # Where in `tokens` each sequence's piece ends.
    block_table: jax.Array

    def attend(
        self, ops: Operators, q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache, window: Window
    ) -> tuple[jax.Array, Cache]:
        cache = ops.reshape_and_cache_flash(
            k, v, *cache, self.slots, _FORMATS.get(cache[0].dtype.name, "auto")
        )
        longest = len(q), self.block_table.shape[1] * cache[0].shape[1]
        bounds = self.query_bounds, self.key_bounds
        out = ops.flash_attn_varlen_func(
            q, *cache, *bounds, *longest, causal=True, window_size=window, block_table=self.block_table
        )
        return out, cache

    def last_of_each(self, ops: Operators, x: jax.Array) -> jax.Array:
        return ops.embedding(self.last_tokens, x)


class Decode(NamedTuple):
    """One new token for each sequence."""

    tokens: jax.Array
    positions: jax.Array
    lengths: jax.Array  # As `positions`, but -1 for a row that is padding.
    block_table: jax.Array

    def attend(
        self, ops: Operators, q: jax.Array, k: jax.Array, v: jax.Array, cache: Cache, window: Window
    ) -> tuple[jax.Array, Cache]:
        out, k_cache, v_cache = ops.flash_attn_with_kvcache(
            q[:, None],
            *cache,
            k[:, None],
            v[:, None],
            cache_seqlens=self.lengths,
            block_table=self.block_table,
            window_size=window,
        )
        return out, (k_cache, v_cache)

    def last_of_each(self, ops: Operators, x: jax.Array) -> jax.Array:
        return x


def forward(
    config: Config, ops: Operators, weights: Weights, batch: Prefill | Decode, caches: list[Cache]
) -> tuple[jax.Array, list[Cache]]:
    """Each sequence's float32 logits for its next token, and the caches with the batch stored."""

    def linear(x: jax.Array, layer: Linear) -> jax.Array:
        return ops.gemm(x, layer.weight, layer.bias, trans_b=True)

    def summed_linear(x: jax.Array, layer: Linear) -> jax.Array:
        if ops.axis is None:
            return linear(x, layer)
        part = ops.gemm(x, layer.weight, trans_b=True, preferred_element_type=jnp.float32)
        whole = jax.lax.psum(part, ops.axis)  # Rounded once, as on one device.
        return (whole if layer.bias is None else whole + layer.bias).astype(x.dtype)

    def add_and_norm(
        x: jax.Array, residual: jax.Array | None, weight: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if residual is None:
            return ops.rms_norm(x, weight, config.epsilon), x
        return ops.fused_add_rms_norm(x, residual, weight, config.epsilon)

    def attention(x: jax.Array, layer: Layer, cache: Cache, window: int | None) -> tuple[jax.Array, Cache]:
        heads = linear(x, layer.qkv).reshape(len(x), -1, config.head_size)
        q, k, v = jnp.split(heads, [config.heads, config.heads + config.kv_heads], axis=1)
        if config.head_norms:
            q, k = (
                ops.rms_norm(q, layer.q_norm, config.epsilon),
                ops.rms_norm(k, layer.k_norm, config.epsilon),
            )
        q, k = ops.rotary_embedding(batch.positions, q, k, config.head_size, weights.angles, is_neox=True)
        out, cache = batch.attend(ops, q, k, v, cache, (window - 1, 0) if window else (-1, -1))
        return summed_linear(out.reshape(len(x), -1), layer.attention_out), cache

    x, residual, new_caches = ops.embedding(batch.tokens, weights.embedding), None, []
    for layer, cache, window in zip(weights.layers, caches, config.windows, strict=True):
        x, residual = add_and_norm(x, residual, layer.attention_norm)
        x, cache = attention(x, layer, cache, window)
        x, residual = add_and_norm(x, residual, layer.mlp_norm)
        x = summed_linear(ops.silu_and_mul(linear(x, layer.gate_up)), layer.down)
        new_caches.append(cache)
    x, _ = add_and_norm(x, residual, weights.final_norm)
    logits = ops.gemm(
        batch.last_of_each(ops, x), weights.head, trans_b=True, preferred_element_type=jnp.float32
    )
    return logits, new_caches
