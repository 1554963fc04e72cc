from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax._primitive import Operand, Operator, as_result
from infiniops_jax.ops import _attention as attention
from infiniops_jax.ops import _attention_examples, _fp8
from infiniops_jax.ops import _kvcache_rules as rules
from infiniops_jax.ops._attend import attend, layer_is_bad, locate, used_keys
from infiniops_jax.ops._checks import Checks, Indices, like
from infiniops_jax.ops._indexing import in_range, put_or_drop, take_or_nan
from infiniops_jax.ops._rotary import rotate_pairs

_PADDING = -1
_MAX_SPLITS = 128
_MAX_TREE_QUERIES = 64


def flash_attn_with_kvcache(
    q: Operand,
    k_cache: Operand,
    v_cache: Operand,
    k: Operand | None = None,
    v: Operand | None = None,
    rotary_cos: Operand | None = None,
    rotary_sin: Operand | None = None,
    cache_seqlens: Operand | None = None,
    cache_batch_idx: Operand | None = None,
    cache_leftpad: Operand | None = None,
    block_table: Operand | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Operand | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    layer: Operand | None = None,
    k_scale: Operand | None = None,
    v_scale: Operand | None = None,
    tree_mask: Operand | None = None,
    implementation: str | None = None,
) -> Any:
    """Append to a KV cache and attend to it, as FlashAttention-2's `flash_attn_with_kvcache` does.

    Computes `softmax(softmax_scale * q @ keys.T) @ values` for each sequence and head, with float32
    sums. Query `i` is at position `p = i + keys - queries`, so the last query lines up with the last
    key. An append changes the caches in place if they are donated, or Refs.

    Args:
        q: `[batch, queries, heads, head_size]`. Head `h` reads KV head `h // (heads / kv_heads)`.
        k_cache: `[rows, capacity, kv_heads, head_size]`, or with `block_table`
            `[pages, page_size, kv_heads, head_size]`. In the dtype of `q`, or fp8.
        v_cache: As `k_cache`.
        k: `[batch, new_tokens, kv_heads, head_size]`, stored from `cache_seqlens` on, then attended to.
        v: As `k`.
        rotary_cos: `[positions, R / 2]`, in the dtype of `q`. Rotates the first `R` channels of new key
            `t` by position `cache_seqlens + t`, and query `i` by `cache_seqlens + i`; but with no
            window and no causal mask, every query by `cache_seqlens`.
        rotary_sin: As `rotary_cos`.
        cache_seqlens: `[batch]` or a scalar: the lengths before the append, left padding included.
            `None` means full. -1 makes a row padding, which stores nothing and gives zeros.
        cache_batch_idx: `[batch]`: the row of a dense cache that each sequence has.
        cache_leftpad: `[batch]`: where in a dense cache's row each sequence's key 0 is.
        block_table: `[batch, max_pages]`. Key `j` is at `cache[table[j // page_size], j % page_size]`.
        softmax_scale: `head_size ** -0.5` by default. Static under `jit`, as are the numbers and flags
            below.
        causal: Sets the right side of the window to 0.
        window_size: `(left, right)`: a query sees keys `p - left` to `p + right`. Negative is no limit.
        softcap: If above 0, a score `s` becomes `softcap * tanh(s / softcap)`.
        rotary_interleaved: Pair `i` is channels `(2 * i, 2 * i + 1)` if true, else `(i, i + R / 2)`.
            Llama and Qwen3 weights in transformers' layout need `False`.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`. Key `j` then loses `slope * abs(p - j)`.
        num_splits: On a GPU, at most how many split-KV parts a sequence has, on average. 0 chooses.
            With 1, a row's bits do not depend on the batch. It changes rounding only.
        return_softmax_lse: Also return the log-sum-exp of each row of scores.
        layer: Says that the caches have a leading layer axis, and picks one. It may be traced.
        k_scale: What fp8 keys are multiplied by: a scalar, or float32 `[kv_heads]`. 1 by default.
        v_scale: The same for the values. Other dtypes ignore both.
        tree_mask: bool `[batch, queries, queries]` or `[queries, queries]`, for up to 64 queries. Query
            `i` sees every key before the last `queries`, and of those the `j`-th if `tree_mask[i, j]`.
            It replaces `causal`, and excludes a window, `alibi_slopes` and `rotary_cos`.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `out`, with the shape and dtype of `q`; then `lse` if asked for, float32 `[batch, heads, queries]`;
        then `k_cache, v_cache` if `k` and `v` were given, unless the caches are Refs. A row that sees
        no key has zeros, and an LSE of `+inf`.
    """
    check = Checks("flash_attn_with_kvcache")
    axes = ("batch", "capacity", "kv_heads", "head_size") if block_table is None else attention.PAGED_AXES
    k_cache, v_cache, layer = attention.check_keys_and_values(
        check, axes, layer, k_cache=k_cache, v_cache=v_cache
    )
    q = attention.check_queries(check, q, ("batch", "queries"), k_cache)
    causal = check.static_flag("causal", causal) and tree_mask is None
    options = attention.check_scores(check, q, softmax_scale, causal, window_size, softcap) | {
        "rotary_interleaved": check.static_flag("rotary_interleaved", rotary_interleaved),
        "num_splits": check.static_int("num_splits", num_splits),
        "return_lse": check.static_flag("return_softmax_lse", return_softmax_lse),
    }
    check.in_range("num_splits", np.array(options["num_splits"]), 0, _MAX_SPLITS)
    batch, queries, heads, _ = q.shape

    k, v = _check_append(check, q, k, v, cache_seqlens, k_cache)
    cos, sin = _check_rotary_tables(check, q, k, rotary_cos, rotary_sin)
    tree_mask = _check_tree(check, q, tree_mask, options, alibi_slopes=alibi_slopes, rotary_cos=cos)
    rows, pads, table = _check_layout(check, batch, k_cache, cache_batch_idx, cache_leftpad, block_table)
    capacity = k_cache.shape[-3] * (table.array.shape[1] if table else 1)
    lengths, known = _check_lengths(check, batch, cache_seqlens, capacity)

    if known is not None:
        live, new_tokens = known != _PADDING, 0 if k is None else k.shape[1]
        check.in_range("cache_seqlens", known[live], 0, capacity - new_tokens)
        if rows and rows.values is not None:
            check.in_range("cache_batch_idx", rows.values[live], 0, k_cache.shape[-4] - 1)
        if pads and pads.values is not None:
            _check_pads(check, pads.values[live], known[live])
        if cos is not None and live.any():
            needed = known.max() + _rotary_positions(queries, new_tokens, **options)
            check.require(
                needed <= cos.shape[0],
                f"`rotary_cos` must have {needed} rows for `cache_seqlens`, got {cos.shape[0]}",
            )
        if table:
            ends = np.where(live, known + new_tokens, 0)
            starts = np.minimum(attention.first_keys(queries, ends, options["window_left"]), known)
            attention.check_used_pages(check, table, starts, ends, k_cache)

    operands = {
        "q": q,
        "k": k,
        "v": v,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "rotary_cos": cos,
        "rotary_sin": sin,
        "cache_seqlens": lengths,
        "cache_batch_idx": rows.array if rows else None,
        "cache_leftpad": pads.array if pads else None,
        "block_table": table.array if table else None,
        "alibi_slopes": attention.check_slopes(check, alibi_slopes, batch, heads),
        "layer": layer,
        **_fp8.check_scales(check, k_cache, k_scale, v_scale),
        "tree_mask": tree_mask,
    }
    written = () if k is None else ("k_cache", "v_cache")
    return as_result(_OPERATOR(implementation, operands, written=written, **options))


def _check_append(
    check: Checks, q: jax.Array, k: Any, v: Any, cache_seqlens: Any, cache: jax.Array
) -> tuple[jax.Array | None, jax.Array | None]:
    if k is None and v is None:
        return None, None
    is_whole = k is not None and v is not None and cache_seqlens is not None
    check.require(is_whole, "an append needs all of `k`, `v` and `cache_seqlens`")
    k, v = check.floats("k", k, q.dtype), check.floats("v", v, q.dtype)
    check.shape("k", k, (q.shape[0], "new_tokens", *cache.shape[-2:]))
    check.shape("v", v, k.shape)
    check.require(q.size or not k.size, f"an append needs a query, got `q` of {list(q.shape)}")
    return k, v


def _check_rotary_tables(
    check: Checks, q: jax.Array, k: jax.Array | None, cos: Any, sin: Any
) -> tuple[jax.Array | None, jax.Array | None]:
    if cos is None and sin is None:
        return None, None
    is_whole = cos is not None and sin is not None and k is not None
    check.require(is_whole, "rotary needs all of `rotary_cos`, `rotary_sin` and new keys in `k`")
    cos, sin = check.floats("rotary_cos", cos, q.dtype), check.floats("rotary_sin", sin, q.dtype)
    check.shape("rotary_cos", cos, ("positions", "pairs"))
    check.shape("rotary_sin", sin, cos.shape)
    most = q.shape[-1] // 2
    check.require(
        0 < cos.shape[1] <= most, f"`rotary_cos` must have from 1 to {most} columns, got {cos.shape[1]}"
    )
    return cos, sin


def _check_tree(
    check: Checks, q: jax.Array, tree_mask: Any, options: dict[str, Any], **excluded: Any
) -> jax.Array | None:
    if tree_mask is None:
        return None
    mask = check.of_dtype("tree_mask", check.array("tree_mask", tree_mask), [jnp.dtype(bool)])
    batch, queries = q.shape[:2]
    check.require(
        queries <= _MAX_TREE_QUERIES, f"`tree_mask` is for up to {_MAX_TREE_QUERIES} queries, got {queries}"
    )
    check.require(
        mask.shape in ((queries, queries), (batch, queries, queries)),
        f"`tree_mask` must be {[queries] * 2} or {[batch, queries, queries]}, got {list(mask.shape)}",
    )
    window = (options["window_left"], options["window_right"]) if attention.is_local(**options) else None
    for name, value in {"window_size": window, **excluded}.items():
        check.require(
            value is None,
            f"`tree_mask` excludes `{name}`, which takes a query's position from its index, not its depth",
        )
    return mask


def _check_layout(
    check: Checks, batch: int, cache: jax.Array, cache_batch_idx: Any, cache_leftpad: Any, block_table: Any
) -> tuple[Indices | None, Indices | None, Indices | None]:
    """The last three arguments, which say where each sequence's keys are."""

    def for_dense(name: str, value: Any) -> Indices | None:
        if value is None:
            return None
        check.require(block_table is None, f"`{name}` is for a dense cache, got `block_table` too")
        indices = check.indices(name, value)
        check.shape(name, indices.array, [batch])
        return indices

    rows, pads = for_dense("cache_batch_idx", cache_batch_idx), for_dense("cache_leftpad", cache_leftpad)
    if block_table is not None:
        return None, None, attention.check_block_table(check, block_table, batch)
    check.require(
        rows or cache.shape[-4] >= batch,
        f"`k_cache` must have a row for each of {batch} sequences, got {cache.shape[-4]}",
    )
    return rows, pads, None


def _check_lengths(
    check: Checks, batch: int, cache_seqlens: Any, capacity: int
) -> tuple[jax.Array | None, np.ndarray | None]:
    """The operand, and each row's length if it is known."""
    if cache_seqlens is None:
        return None, np.full(batch, capacity)
    lengths, known = check.indices("cache_seqlens", cache_seqlens)
    lengths = jnp.full(batch, lengths) if lengths.ndim == 0 else lengths
    check.shape("cache_seqlens", lengths, [batch])
    return lengths, None if known is None else np.broadcast_to(known, batch)


def _check_pads(check: Checks, pads: np.ndarray, lengths: np.ndarray) -> None:
    if (bad := np.flatnonzero((pads < 0) | (pads > lengths))).size:
        pad, length = pads[bad[0]], lengths[bad[0]]
        check.require(False, f"`cache_leftpad` must be from 0 to its row's length of {length}, got {pad}")


def _rotary_positions(queries: int, new_tokens: int, **options: Any) -> int:
    """How many positions, from a sequence's length on, the rotary tables must have."""
    return max(new_tokens, queries if attention.is_local(**options) else 1)


def _outputs(q: Any, return_lse: bool, **_: Any) -> list[jax.ShapeDtypeStruct]:
    batch, queries, heads = q.shape[:3]
    return [*like(q), jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32)] if return_lse else like(q)


def _definition(
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    k_cache: jax.Array,
    v_cache: jax.Array,
    rotary_cos: jax.Array | None,
    rotary_sin: jax.Array | None,
    cache_seqlens: jax.Array | None,
    cache_batch_idx: jax.Array | None,
    cache_leftpad: jax.Array | None,
    block_table: jax.Array | None,
    alibi_slopes: jax.Array | None,
    layer: jax.Array | None,
    tree_mask: jax.Array | None,
    rotary_interleaved: bool,
    num_splits: int,
    return_lse: bool,
    **scoring: Any,
) -> list[jax.Array]:
    (batch, queries, heads, _), (pages, page_size) = q.shape, k_cache.shape[-4:-2]
    rows = jnp.arange(batch) if cache_batch_idx is None else cache_batch_idx
    table = rows[:, None] if block_table is None else block_table  # Dense: a page a row.
    capacity, new_tokens = table.shape[1] * page_size, 0 if k is None else k.shape[1]
    lengths = jnp.full(batch, capacity) if cache_seqlens is None else cache_seqlens
    pads = jnp.zeros_like(lengths) if cache_leftpad is None else cache_leftpad
    fits = in_range(lengths, capacity - new_tokens + 1) & (pads >= 0) & (pads <= lengths)
    fits &= in_range(rows, pages) if block_table is None else True

    written = []
    if k is not None and v is not None:
        positions = lengths[:, None] + jnp.arange(new_tokens)
        if rotary_cos is not None and rotary_sin is not None:
            fits &= lengths <= len(rotary_cos) - _rotary_positions(queries, new_tokens, **scoring)
            query_positions = lengths[:, None] + jnp.arange(queries) * attention.is_local(**scoring)
            q, k = (
                _rotate(x, jnp.where(fits[:, None], at, 0), rotary_cos, rotary_sin, rotary_interleaved)
                for x, at in ((q, query_positions), (k, positions))
            )
        where = jax.vmap(locate, (0, 0, None))(table, jnp.where(fits[:, None], positions, -1), page_size)
        k_cache = put_or_drop(k_cache, _fp8.as_stored(k, k_cache, scoring["k_scale"]), layer, *where)
        v_cache = put_or_drop(v_cache, _fp8.as_stored(v, v_cache, scoring["v_scale"]), layer, *where)
        written = [k_cache, v_cache]

    def one_sequence(
        q: jax.Array,
        row: jax.Array,
        length: jax.Array,
        pad: jax.Array,
        fits: jax.Array,
        slopes: Any,
        tree: Any,
    ) -> list[jax.Array]:
        key, keys = jnp.arange(capacity), jnp.where(fits, length - pad + new_tokens, 0)
        where = locate(row, pad + key, page_size)
        own = take_or_nan(k_cache, layer, *where), take_or_nan(v_cache, layer, *where)
        used = used_keys(key, queries, keys, scoring["window_left"])
        bad = ~fits | layer_is_bad(layer, k_cache) | jnp.any(used & ~in_range(where[0], pages))
        results = attend(q, *own, queries, keys, slopes, tree, **scoring)
        return [jnp.where(bad & (length != _PADDING), jnp.nan, result) for result in results]

    slopes = None if alibi_slopes is None else jnp.broadcast_to(alibi_slopes, (batch, heads))
    trees = None if tree_mask is None else jnp.broadcast_to(tree_mask, (batch, queries, queries))
    out, lse = jax.vmap(one_sequence)(q, table, lengths, pads, fits, slopes, trees)
    return [out, lse, *written] if return_lse else [out, *written]


def _rotate(
    heads: jax.Array, positions: jax.Array, cos: jax.Array, sin: jax.Array, interleaved: bool
) -> jax.Array:
    cos, sin = (take_or_nan(table, positions[..., None]).astype(jnp.float32) for table in (cos, sin))
    return rotate_pairs(heads, cos, sin, is_neox=not interleaved)


_OPERATOR = Operator(
    "flash_attn_with_kvcache",
    _definition,
    _outputs,
    axes=rules.axes,
    batched=rules.batched,
    resident=rules.CACHES,
    ignores=dict.fromkeys(rules.CACHES, rules.NOT_IN_APPEND),
    on_shard=rules.on_shard,
    no_derivative="its kernels are for inference and have no derivative, got one asked of `{operand}`",
    examples=_attention_examples.KVCACHE,
)
