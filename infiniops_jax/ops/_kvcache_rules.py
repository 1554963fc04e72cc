"""How `flash_attn_with_kvcache` is batched, and sharded over devices."""

from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Application, Axes, Batch, Split
from infiniops_jax.ops._attention import BY_HEAD, is_local
from infiniops_jax.ops._folding import Pool, as_query_heads, by_sequence
from infiniops_jax.ops._sharded_rows import ShardedRows

CACHES = ("k_cache", "v_cache")
_BY_QUERY_HEAD = ("q", "alibi_slopes")
NOT_IN_APPEND = (*_BY_QUERY_HEAD, "tree_mask")
_LENGTHS = ("cache_seqlens", "cache_leftpad")
_PLACES = ("cache_batch_idx", "block_table")


def batched(batch: Batch) -> list[jax.Array] | None:
    if batch.maps_only(*_BY_QUERY_HEAD):
        return as_query_heads(batch, lse_axis=1)
    if batch.maps("layer", "rotary_cos", "rotary_sin", "k_scale", "v_scale"):
        return None
    if not (pool := Pool.of(batch, *CACHES)):
        return None

    # The members' sequences, end to end.
    sequences = batch["q"].shape[-4]
    changes = {name: batch.joined(name) for name in ("q", "k", "v", *_LENGTHS)}
    if name := next((name for name in _PLACES if batch[name] is not None), None):
        changes[name] = jax.lax.collapse(pool.locate(batch.stacked(name)), 0, 2)
    elif not batch.maps(*CACHES) or batch["layer"] is not None or pool.items != sequences:
        changes["cache_batch_idx"] = (pool.first[:, None] + jnp.arange(sequences, dtype=jnp.int32)).ravel()
    for name, rank in (("alibi_slopes", 1), ("tree_mask", 2)):
        if (operand := by_sequence(batch, name, rank, sequences)) is not None:
            changes[name] = jax.lax.collapse(operand, 0, 2)
    results, outputs = batch.bind(**changes, **pool.operands), 1 + batch["return_lse"]
    caches = [cache.reshape(batch["k_cache"].shape) for cache in results[outputs:]]
    return [*map(batch.parted, results[:outputs]), *caches]


def axes(q: Any, k_cache: Any, cache_batch_idx: Any, block_table: Any, return_lse: bool, **_: Any) -> Axes:
    batch: str | None = "batch"
    if block_table is not None:
        rows = None
    elif cache_batch_idx is not None:
        rows = "cache_rows"
    elif k_cache.shape[-4] == q.shape[0]:
        rows = batch
    else:  # Sequence `i` has row `i`, but their shards would not line up.
        rows, batch = "cache_rows", None
    tokens = (batch, None, *BY_HEAD)
    names: dict[str, Any] = {
        **dict.fromkeys(CACHES, (rows, None, *BY_HEAD)),
        **dict.fromkeys(("q", "k", "v"), tokens),
        **dict.fromkeys((*_LENGTHS, "cache_batch_idx"), (batch,)),
        **dict.fromkeys(("k_scale", "v_scale"), ("heads",)),
        "block_table": (batch, None),
        "alibi_slopes": (batch, "heads"),
        "tree_mask": (batch, None, None),
    }
    return Axes(names, [tokens, (batch, "heads", None)] if return_lse else [tokens])


def on_shard(shard: Application, split: Split) -> list[jax.Array]:
    shares_cache = any(shard[name] is not None for name in _PLACES)
    if shard.written and shares_cache and "batch" in split:
        *_, k_cache, v_cache = _on_own_rows(_append_of_whole_batch(shard, split["batch"]), split)
        shard = shard.replace(k_cache=k_cache, v_cache=v_cache)
    return _on_own_rows(shard, split)


def _append_of_whole_batch(shard: Application, mesh_axes: tuple[str, ...]) -> Application:
    """Devices with different sequences hold copies of one cache, and each must store every new token.

    The call attends to one key a query, and so costs next to nothing.
    """
    gathered = {
        name: jax.lax.all_gather(shard[name], mesh_axes, tiled=True)
        for name in ("k", "v", *_LENGTHS, *_PLACES)
        if shard[name] is not None
    }
    # The same number of rotary positions as the real call, so that the same rows are bad.
    queries = shard["q"].shape[1] if is_local(**shard.options) else 1
    k = gathered["k"]
    q = jnp.zeros((len(k), queries, *k.shape[2:]), k.dtype)
    one_key = {"window_left": 0, "window_right": 0, "alibi_slopes": None, "tree_mask": None}
    return shard.replace(**gathered, **one_key, q=q, return_lse=False)


def _on_own_rows(shard: Application, split: Split) -> list[jax.Array]:
    if "cache_rows" not in split:
        return shard.bind()
    indices = shard["cache_batch_idx"]
    indices = jnp.arange(len(shard["q"]), dtype=jnp.int32) if indices is None else indices
    rows = ShardedRows(indices, shard["k_cache"].shape[-4], split["cache_rows"])
    results, outputs = shard.bind(cache_batch_idx=rows.local_indices()), len(shard.outputs)
    return [*map(rows.merge, results[:outputs]), *results[outputs:]]
