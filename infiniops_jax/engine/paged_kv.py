"""The `kv` that a model gets in the engine's steps. It hides pages, prefill and decode."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from infiniops_jax.engine.batch_inputs import PrefillInputs
from infiniops_jax.engine.kv_cache import Cache, CacheLayout
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.protocol import checked_layer, is_traced, window_size

_FP8_NAMES = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}
Heads = tuple[jax.Array, jax.Array, jax.Array]  # q, k and v.


class PrefillBatch(NamedTuple):
    """A batch of prompts' chunks and single new tokens, packed end to end."""

    tokens: jax.Array
    positions: jax.Array
    slots: jax.Array
    query_bounds: jax.Array
    key_bounds: jax.Array
    last_tokens: jax.Array  # Where in `tokens` each sequence's chunk ends.
    block_table: jax.Array

    @classmethod
    def of(cls, inputs: PrefillInputs, page_size: int) -> Self:
        tokens, query_bounds, key_bounds, table, _ = inputs
        index, chunk_ends = jnp.arange(len(tokens), dtype=jnp.int32), query_bounds[1:]
        rows = jnp.searchsorted(chunk_ends, index, side="right", method="compare_all")
        is_padding = index >= chunk_ends[-1]
        positions = jnp.where(
            is_padding, 0, index + (jnp.diff(key_bounds) - chunk_ends).take(rows, mode="clip")
        )
        pages = table.at[rows, positions // page_size].get(mode="clip")
        slots = jnp.where(is_padding, -1, pages * page_size + positions % page_size)
        return cls(tokens, positions, slots, query_bounds, key_bounds, chunk_ends - 1, table)

    def attend(
        self, ops: Operators, heads: Heads, cache: Cache, layer: Any, **options: Any
    ) -> tuple[jax.Array, Cache]:
        q, k, v = heads
        fp8_name = _FP8_NAMES.get(cache[0].dtype.name, "auto")
        scales = options.get("k_scale"), options.get("v_scale")
        cache = tuple(ops.reshape_and_cache_flash(k, v, *cache, self.slots, fp8_name, *scales, layer=layer))
        bounds = self.query_bounds, self.key_bounds
        longest = len(q), self.block_table.shape[1] * cache[0].shape[-3]
        out = ops.flash_attn_varlen_func(
            q, *cache, *bounds, *longest, causal=True, block_table=self.block_table, layer=layer, **options
        )
        return out, cache

    def last_of_each(self, ops: Operators, hidden: jax.Array) -> jax.Array:
        return ops.embedding(self.last_tokens, hidden)


class DecodeBatch(NamedTuple):
    """A batch with as many new tokens for each sequence: one, and any drafts after it."""

    tokens: jax.Array
    positions: jax.Array
    lengths: jax.Array  # Of each sequence's cached tokens. -1 for a row that is padding.
    block_table: jax.Array

    def attend(
        self, ops: Operators, heads: Heads, cache: Cache, layer: Any, **options: Any
    ) -> tuple[jax.Array, Cache]:
        q, k, v = (each.reshape(len(self.lengths), -1, *each.shape[1:]) for each in heads)
        options["causal"] = q.shape[1] > 1
        out, k_cache, v_cache = ops.flash_attn_with_kvcache(
            q, *cache, k, v, cache_seqlens=self.lengths, block_table=self.block_table, layer=layer, **options
        )
        return out.reshape(heads[0].shape), (k_cache, v_cache)

    def last_of_each(self, ops: Operators, hidden: jax.Array) -> jax.Array:
        return hidden


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedKV:
    """The paged KV cache, together with the batch that says where each row's keys go."""

    caches: list[Cache]
    batch: PrefillBatch | DecodeBatch
    layout: CacheLayout = field(metadata={"static": True})
    ops: Operators = field(metadata={"static": True})
    scales: jax.Array | None = None  # For an fp8 cache: `[layers, 2, 1 or kv_heads]`.

    def attend(
        self,
        layer: Any,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        softmax_scale: float | None = None,
        softcap: float = 0.0,
    ) -> tuple[jax.Array, Self]:
        window = window_size(checked_layer(self.layout.layers, layer, len(self.batch.tokens), q, k, v))
        if is_traced(layer) and not self.layout.is_stacked:
            raise ValueError("A model that passes a traced `layer` must do so for every number of tokens.")
        index, layer_in_stack = (0, layer) if self.layout.is_stacked else (layer, None)
        caches, heads = list(self.caches), (q, k, v)
        options: dict[str, Any] = {"softmax_scale": softmax_scale, "softcap": softcap, "window_size": window}
        if (dtype := caches[index][0].dtype).name not in _FP8_NAMES:
            heads = q.astype(dtype), k.astype(dtype), v.astype(dtype)
        elif self.scales is not None:
            pick = jax.lax.dynamic_index_in_dim if is_traced(layer) else jax.lax.index_in_dim
            options["k_scale"], options["v_scale"] = jnp.unstack(pick(self.scales, layer, keepdims=False))
        out, caches[index] = self.batch.attend(self.ops, heads, caches[index], layer_in_stack, **options)
        return out.astype(q.dtype), replace(self, caches=caches)
