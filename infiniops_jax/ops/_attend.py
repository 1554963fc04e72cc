"""Attention for one sequence in plain `jax.numpy`, and the way to its keys."""

from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax.ops._indexing import in_range


def layer_is_bad(layer: jax.Array | None, stacked: jax.Array) -> jax.Array:
    return jnp.asarray(False) if layer is None else ~in_range(layer, stacked.shape[0])


def locate(pages: jax.Array, keys: jax.Array, page_size: int) -> tuple[jax.Array, jax.Array]:
    """The page and offset of each key, from a row of a block table. Past its end, page -1."""
    if pages.size == 0 or page_size == 0:
        return jnp.full_like(keys, -1), keys
    page = pages.at[keys // page_size].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return page, keys % page_size


def sound_sequences(
    query_bounds: jax.Array, key_bounds: jax.Array, total_q: int, total_k: int | None
) -> jax.Array:
    """Which packed sequences count: those before the first whose bounds are bad. Paged keys have no total."""
    first_query, end_query = query_bounds[..., :-1], query_bounds[..., 1:]
    first_key, end_key = key_bounds[..., :-1], key_bounds[..., 1:]
    sound = (query_bounds[..., :1] == 0) & (first_query <= end_query) & (end_query <= total_q)
    sound &= (first_key >= 0) & (first_key <= end_key) & (True if total_k is None else end_key <= total_k)
    return jnp.cumsum(~sound, -1) == 0


def used_keys(key: jax.Array, queries: Any, keys: jax.Array, window_left: int) -> jax.Array:
    """Which of a sequence's keys some query sees."""
    in_window = keys - queries - key <= window_left if window_left >= 0 else True
    return (key < keys) & (queries > 0) & in_window


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    queries: Any,
    keys: jax.Array,
    slopes: jax.Array | None,
    tree_mask: jax.Array | None = None,
    *,
    k_scale: jax.Array | None,
    v_scale: jax.Array | None,
    softmax_scale: float,
    softcap: float,
    window_left: int,
    window_right: int,
) -> tuple[jax.Array, jax.Array]:
    """The output and the LSE, `[heads, rows]`. The first `queries` rows and `keys` keys count."""
    rows, heads, head_size = q.shape
    kv_heads, query, key = k.shape[1], jnp.arange(rows), jnp.arange(len(k))
    behind = (query - queries + keys)[:, None] - key
    visible = key < keys
    visible &= behind <= window_left if window_left >= 0 else True
    visible &= -behind <= window_right if window_right >= 0 else True
    if tree_mask is not None and tree_mask.size:
        column = key - (keys - queries)
        visible &= (column < 0) | tree_mask[:, column.clip(0, rows - 1)]

    # A weight of 0 does not silence a NaN, in the result or in a gradient.
    used = used_keys(key, queries, keys, window_left)[:, None, None]
    k, v = (jnp.where(used, x.astype(q.dtype), 0) for x in (k, v))
    # Not where every row counts: on x86, jaxlib 0.12.1 can abort as it compiles that in bfloat16.
    if not (isinstance(queries, int) and queries == rows):
        q = jnp.where((query < queries)[:, None, None], q, 0)

    def per_kv_head(scale: jax.Array | None) -> Any:
        return 1 if scale is None else scale[:, None, None, None]

    exact: dict[str, Any] = {"precision": "highest", "preferred_element_type": jnp.float32}
    grouped = q.reshape(rows, kv_heads, heads // kv_heads, head_size)
    scores = softmax_scale * per_kv_head(k_scale) * jnp.einsum("qhgd,khd->hgqk", grouped, k, **exact)
    if softcap:
        scores = softcap * jnp.tanh(scores / softcap)
    if slopes is not None:
        scores -= slopes.reshape(*grouped.shape[1:3], 1, 1) * abs(behind).astype(jnp.float32)
    scores = jnp.where(visible, scores, -jnp.inf)

    largest = jax.lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    weights = jnp.exp(scores - jnp.where(largest == -jnp.inf, 0, largest))
    total = weights.sum(-1, keepdims=True)
    divisor = jnp.where(total == 0, 1, total)
    out = jnp.einsum("hgqk,khd->hgqd", weights.astype(v.dtype), v, **exact) * per_kv_head(v_scale) / divisor
    lse = jnp.where(total == 0, jnp.inf, largest + jnp.log(divisor))
    return out.transpose(2, 0, 1, 3).reshape(q.shape).astype(q.dtype), lse.reshape(heads, rows)
