from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from infiniops_jax._primitive import Operator
from infiniops_jax.ops import _attention as attention
from infiniops_jax.ops._checks import Checks, like
from infiniops_jax.ops._indexing import in_range, put_or_drop, take_or_nan

_PADDING = -1


def flash_attn_with_kvcache(
    q: ArrayLike,
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    k: ArrayLike | None = None,
    v: ArrayLike | None = None,
    rotary_cos: ArrayLike | None = None,
    rotary_sin: ArrayLike | None = None,
    cache_seqlens: ArrayLike | None = None,
    cache_batch_idx: ArrayLike | None = None,
    cache_leftpad: ArrayLike | None = None,
    block_table: ArrayLike | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: ArrayLike | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    layer: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    implementation: str | None = None,
) -> Any:
    """Append to a KV cache and attend to it, as FlashAttention-2's `flash_attn_with_kvcache` does.

    Computes `softmax(softmax_scale * q @ keys.T) @ values` for each sequence and head, with float32
    sums. Donate the caches, and an append changes them in place. The rotary tables,
    `cache_batch_idx`, `cache_leftpad`, `window_size`, `softcap`, `alibi_slopes`, `num_splits`,
    `return_softmax_lse` and the fp8 scales are not implemented yet.

    Args:
        q: `[batch, queries, heads, head_size]`. Head `h` reads KV head `h // (heads / kv_heads)`.
        k_cache: `[batch, capacity, kv_heads, head_size]`, or with `block_table`
            `[pages, page_size, kv_heads, head_size]`.
        v_cache: As `k_cache`.
        k: `[batch, new_tokens, kv_heads, head_size]`, stored from `cache_seqlens` on, then attended to.
        v: As `k`.
        cache_seqlens: `[batch]` or a scalar: the lengths before the append. `None` means full. -1
            makes a row padding, which stores nothing and gives zeros.
        block_table: `[batch, max_pages]`. Key `j` is at `cache[table[j // page_size], j % page_size]`.
        softmax_scale: `head_size ** -0.5` by default. Static under `jit`, as is `causal`.
        causal: The last query sees all the keys, and each earlier query one fewer.
        layer: Says that the caches have a leading layer axis, and picks one. It may be traced.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `out`, with the shape and dtype of `q`; or `(out, k_cache, v_cache)` if `k` and `v` were given.
    """
    check = Checks("flash_attn_with_kvcache")
    check.not_built(
        rotary_cos=rotary_cos is not None,
        rotary_sin=rotary_sin is not None,
        cache_batch_idx=cache_batch_idx is not None,
        cache_leftpad=cache_leftpad is not None,
        num_splits=check.static_int("num_splits", num_splits),
        return_softmax_lse=check.static_flag("return_softmax_lse", return_softmax_lse),
        k_scale=k_scale is not None,
        v_scale=v_scale is not None,
    )
    axes = ("batch", "capacity", "kv_heads", "head_size") if block_table is None else attention.PAGED_AXES
    k_cache, v_cache, layer = attention.check_keys_and_values(
        check, axes, layer, k_cache=k_cache, v_cache=v_cache
    )
    q = attention.check_queries(check, q, ("batch", "queries"), k_cache)
    options = attention.check_scores(check, q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    batch, capacity = len(q), k_cache.shape[-3]

    table = None
    if block_table is None:
        rows = k_cache.shape[-4]
        check.require(rows >= batch, f"`k_cache` must have a row for each of {batch} sequences, got {rows}")
    else:
        table = attention.check_block_table(check, block_table, batch)
        capacity *= table.array.shape[1]

    new_tokens = 0
    if k is not None or v is not None:
        is_whole = k is not None and v is not None and cache_seqlens is not None
        check.require(is_whole, "an append needs all of `k`, `v` and `cache_seqlens`")
        k, v = check.floats("k", k, q.dtype), check.floats("v", v, q.dtype)
        check.shape("k", k, (batch, "new_tokens", *k_cache.shape[-2:]))
        check.shape("v", v, k.shape)
        check.require(q.size or not k.size, f"an append needs a query, got `q` of {list(q.shape)}")
        new_tokens = k.shape[1]

    lengths, totals = None, np.full(batch, capacity) if cache_seqlens is None else None
    if cache_seqlens is not None:
        lengths, known = check.indices("cache_seqlens", cache_seqlens)
        lengths = jnp.full(batch, lengths) if lengths.ndim == 0 else lengths
        check.shape("cache_seqlens", lengths, [batch])
        if known is not None:
            known = np.broadcast_to(known, batch)
            check.in_range("cache_seqlens", known[known != _PADDING], 0, capacity - new_tokens)
            totals = np.where(known == _PADDING, 0, known + new_tokens)
    if table:
        attention.check_used_pages(check, table, totals, k_cache)

    operands = {
        "q": q,
        "k": k,
        "v": v,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "cache_seqlens": lengths,
        "block_table": table.array if table else None,
        "layer": layer,
    }
    if k is None:
        return _OPERATOR(implementation, operands, **options)[0]
    return tuple(_OPERATOR(implementation, operands, written=("k_cache", "v_cache"), **options))


def _definition(
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    k_cache: jax.Array,
    v_cache: jax.Array,
    cache_seqlens: jax.Array | None,
    block_table: jax.Array | None,
    layer: jax.Array | None,
    **scoring: Any,
) -> list[jax.Array]:
    pages, page_size = k_cache.shape[-4:-2]
    table = jnp.arange(len(q))[:, None] if block_table is None else block_table  # Dense: a page a row.
    capacity, new_tokens = table.shape[1] * page_size, 0 if k is None else k.shape[1]
    lengths = jnp.full(len(q), capacity) if cache_seqlens is None else cache_seqlens
    fits = in_range(lengths, capacity - new_tokens + 1)

    written = []
    if k is not None and v is not None:
        new_keys = jnp.where(fits[:, None], lengths[:, None] + jnp.arange(new_tokens), -1)
        where = jax.vmap(attention.locate, (0, 0, None))(table, new_keys, page_size)
        k_cache, v_cache = put_or_drop(k_cache, k, layer, *where), put_or_drop(v_cache, v, layer, *where)
        written = [k_cache, v_cache]

    def one_sequence(q: jax.Array, row: jax.Array, length: jax.Array, fits: jax.Array) -> jax.Array:
        key, keys = jnp.arange(capacity), jnp.where(fits, length + new_tokens, 0)
        where = attention.locate(row, key, page_size)
        own = take_or_nan(k_cache, layer, *where), take_or_nan(v_cache, layer, *where)
        bad = (
            ~fits
            | attention.layer_is_bad(layer, k_cache)
            | jnp.any((key < keys) & ~in_range(where[0], pages))
        )
        return jnp.where(
            bad & (length != _PADDING), jnp.nan, attention.attend(q, *own, len(q), keys, **scoring)
        )

    return [jax.vmap(one_sequence)(q, table, lengths, fits), *written]


_OPERATOR = Operator("flash_attn_with_kvcache", _definition, lambda q, **_: like(q))
