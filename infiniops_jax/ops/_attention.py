"""What the attention operators and the cache write have in common."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.ops._checks import Checks, Indices
from infiniops_jax.ops._indexing import in_range

MAX_HEAD_SIZE = 256
PAGED_AXES = ("pages", "page_size", "kv_heads", "head_size")


def check_keys_and_values(
    check: Checks, axes: tuple[str, ...], layer: Any, **pair: Any
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """K and V, given by their arguments' names, and the `layer=` that picks from them."""
    (k_name, k), (v_name, v) = pair.items()
    check.not_built(**{f"an fp8 {k_name}": "float8" in str(getattr(k, "dtype", ""))})
    k = check.floats(k_name, k)
    v = check.floats(v_name, v, k.dtype)
    check.shape(k_name, k, axes if layer is None else ("layers", *axes))
    check.shape(v_name, v, k.shape)
    return k, v, check.layer(layer, k_name, k)


def check_queries(check: Checks, q: Any, leading_axes: tuple[str, ...], k: jax.Array) -> jax.Array:
    kv_heads, head_size = k.shape[-2:]
    q = check.floats("q", q, k.dtype)
    check.shape("q", q, (*leading_axes, "heads", head_size))
    check.require(
        0 < head_size <= MAX_HEAD_SIZE, f"the head size must be from 1 to {MAX_HEAD_SIZE}, got {head_size}"
    )
    check.require(
        kv_heads > 0 and q.shape[-2] % kv_heads == 0,
        f"the heads of `q` must be a multiple of the {kv_heads} KV heads, got {q.shape[-2]}",
    )
    return q


def check_scores(
    check: Checks,
    q: jax.Array,
    softmax_scale: Any,
    causal: Any,
    window_size: Any,
    softcap: Any,
    alibi_slopes: Any,
) -> dict[str, Any]:
    """The options that say how scores are made and masked."""
    is_pair = isinstance(window_size, tuple | list) and len(window_size) == 2
    check.require(is_pair, f"`window_size` must be (left, right), got {window_size!r}", TypeError)
    check.not_built(
        window_size=[check.static_int("window_size", bound) for bound in window_size] != [-1, -1],
        softcap=check.static_float("softcap", softcap),
        alibi_slopes=alibi_slopes is not None,
    )
    scale = (
        q.shape[-1] ** -0.5 if softmax_scale is None else check.static_float("softmax_scale", softmax_scale)
    )
    return {"softmax_scale": scale, "causal": check.static_flag("causal", causal)}


def check_block_table(check: Checks, block_table: Any, batch: int) -> Indices:
    table = check.indices("block_table", block_table)
    check.shape("block_table", table.array, (batch, "max_pages"))
    return table


def check_used_pages(check: Checks, table: Indices, lengths: np.ndarray | None, cache: jax.Array) -> None:
    if table.values is not None and lengths is not None:
        pages, page_size = cache.shape[-4:-2]
        used = np.arange(table.values.shape[1]) * page_size < lengths[:, None]
        check.in_range("block_table", table.values[used], 0, pages - 1)


def layer_is_bad(layer: jax.Array | None, stacked: jax.Array) -> jax.Array:
    return jnp.asarray(False) if layer is None else ~in_range(layer, stacked.shape[0])


def locate(pages: jax.Array, keys: jax.Array, page_size: int) -> tuple[jax.Array, jax.Array]:
    """The page and offset of each key, from a row of a block table. Past its end, page -1."""
    if pages.size == 0 or page_size == 0:
        return jnp.full_like(keys, -1), keys
    page = pages.at[keys // page_size].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return page, keys % page_size


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    queries: Any,
    keys: jax.Array,
    softmax_scale: float,
    causal: bool,
) -> jax.Array:
    """Attention for one sequence, whose first `queries` rows of `q` and `keys` rows of `k` count."""
    rows, heads, head_size = q.shape
    key, position = jnp.arange(len(k)), jnp.arange(rows)[:, None] + keys - queries
    visible = (key < keys) & (key <= position if causal else True)
    v = jnp.where((key < keys)[:, None, None], v, 0)  # A weight of 0 does not silence a NaN.

    exact: dict[str, Any] = {"precision": "highest", "preferred_element_type": jnp.float32}
    grouped = q.reshape(rows, k.shape[1], heads // k.shape[1], head_size)
    scores = jnp.where(visible, softmax_scale * jnp.einsum("qhgd,khd->hgqk", grouped, k, **exact), -jnp.inf)
    largest = scores.max(-1, keepdims=True, initial=-jnp.inf)
    weights = jnp.exp(scores - jnp.where(largest == -jnp.inf, 0, largest))
    total = weights.sum(-1, keepdims=True)
    out = jnp.einsum("hgqk,khd->hgqd", weights.astype(v.dtype), v, **exact) / jnp.where(total == 0, 1, total)
    return out.transpose(2, 0, 1, 3).reshape(q.shape).astype(q.dtype)
