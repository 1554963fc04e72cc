"""`flash_attn_varlen_func` in plain `jax.numpy`. It and its derivatives take memory linear in the tokens."""

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from infiniops_jax.ops import _fp8
from infiniops_jax.ops._attend import attend, layer_is_bad, locate, sound_sequences, used_keys
from infiniops_jax.ops._indexing import MAX_INDEX, in_range, take_or_nan

_TILE_QUERIES = 128  # Scores exist for only this many queries at a time.
_LEAST_QUERIES_TO_BRANCH = 32  # For fewer, the branches cost more to compile than they save.


class _Sequences(NamedTuple):
    """What the bounds say of each sequence. One that is not sound has no queries or keys."""

    sound: jax.Array
    bad: jax.Array  # Whether its results are NaN.
    queries: jax.Array
    keys: jax.Array
    most_queries: int
    most_keys: int

    @classmethod
    def of(
        cls,
        q: jax.Array,
        k: jax.Array,
        cu_seqlens_q: jax.Array,
        cu_seqlens_k: jax.Array,
        block_table: jax.Array | None,
        layer: jax.Array | None,
        max_seqlen_q: int,
        max_seqlen_k: int,
        window_left: int,
        **_: Any,
    ) -> Self:
        capacity = k.shape[-3] * (1 if block_table is None else block_table.shape[1])
        most_queries, most_keys = min(max_seqlen_q, len(q)), min(max_seqlen_k, capacity)
        sound = sound_sequences(cu_seqlens_q, cu_seqlens_k, len(q), capacity if block_table is None else None)
        queries, keys = (jnp.where(sound, jnp.diff(bounds), 0) for bounds in (cu_seqlens_q, cu_seqlens_k))
        bad = ~sound | (queries > most_queries) | (keys > most_keys) | layer_is_bad(layer, k)
        if block_table is not None:
            starts = jnp.arange(block_table.shape[1]) * k.shape[-3]
            last_keys = jnp.minimum(starts + k.shape[-3], keys[:, None]) - 1
            used = (starts <= last_keys) & used_keys(last_keys, queries[:, None], keys[:, None], window_left)
            bad |= jnp.any(used & ~in_range(block_table, k.shape[-4]), 1)
        return cls(sound, bad, queries, keys, most_queries, most_keys)

    def bad_rows(self, bounds: jax.Array, total: int) -> jax.Array:
        """The rows of the bad sequences, and after bounds that are not sound, all that remain."""
        starts = jnp.where(jnp.append(self.sound[:1].all(), self.sound), bounds, MAX_INDEX)
        starts = starts.at[0].set(jnp.where(self.sound[:1].all(), bounds[0], 0))
        return jnp.pad(self.bad, 1)[jnp.searchsorted(starts, jnp.arange(total), side="right")]


def definition(return_lse: bool, **call: Any) -> list[jax.Array]:
    q, sequences = call["q"], _Sequences.of(**call)
    bad = sequences.bad_rows(call["cu_seqlens_q"], len(q))
    results = [
        jnp.where(bad[:, None, None], jnp.nan, jnp.zeros_like(q)),
        jnp.where(bad[:, None], jnp.nan, jnp.full_like(q[..., 0], jnp.inf, jnp.float32)),
    ]
    if q.size and len(sequences.bad) and sequences.most_queries and sequences.most_keys:
        results = _fill_tiles(results, sequences, **call)
    return [results[0], results[1].T] if return_lse else results[:1]


def differentiated(q: jax.Array, k: jax.Array, v: jax.Array, **call: Any) -> list[jax.Array]:
    """The same, but that the keys' gradients are summed in float32, and bad rows' gradients are NaN."""
    sequences = _Sequences.of(q, k, **call)

    def spoiled(rows: jax.Array, bounds: jax.Array) -> jax.Array:
        bad = sequences.bad_rows(bounds, rows.shape[-3])
        return rows * jnp.where(bad, jnp.nan, 1).astype(rows.dtype)[:, None, None]

    if not _fp8.is_fp8(k):
        k, v = k.astype(jnp.float32), v.astype(jnp.float32)
        if call["block_table"] is None:
            k, v = spoiled(k, call["cu_seqlens_k"]), spoiled(v, call["cu_seqlens_k"])
    return definition(q=spoiled(q, call["cu_seqlens_q"]), k=k, v=v, **call)


def _fill_tiles(
    results: list[jax.Array],
    sequences: _Sequences,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cu_seqlens_q: jax.Array,
    cu_seqlens_k: jax.Array,
    block_table: jax.Array | None,
    alibi_slopes: jax.Array | None,
    layer: jax.Array | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    deterministic: bool,
    **scoring: Any,
) -> list[jax.Array]:
    """Writes the rows that see a key, for one tile of one sequence's queries at a time."""
    batch, height = len(sequences.bad), min(sequences.most_queries, _TILE_QUERIES)
    counts = jnp.where(sequences.bad, 0, -(-sequences.queries // height))
    ends = jnp.cumsum(counts)
    most_tiles = min(batch * -(-sequences.most_queries // height), (len(q) + batch * (height - 1)) // height)
    tiles = jnp.arange(most_tiles)
    owners = jnp.searchsorted(ends, tiles, side="right").clip(max=batch - 1)
    skipped = (tiles - (ends - counts)[owners]) * height
    remaining = jnp.where(tiles < ends[-1], sequences.queries[owners] - skipped, 0)

    def fill(
        height: int, results: list[jax.Array], index: jax.Array, first_row: jax.Array, queries: jax.Array
    ) -> list[jax.Array]:
        """The tile has the first `height` of its sequence's last `queries` queries."""
        query, key, keys = jnp.arange(height), jnp.arange(sequences.most_keys), sequences.keys[index]
        sees = (query < queries) & (keys > 0)
        sees &= queries - keys - query <= scoring["window_right"] if scoring["window_right"] >= 0 else True
        rows = jnp.where(sees, first_row + query, -1 - query)
        rules: dict[str, Any] = {"unique_indices": True, "wrap_negative_indices": False}
        where: tuple[jax.Array, ...] = (cu_seqlens_k[index] + key,)
        if block_table is not None:
            where = locate(block_table[index], key, k.shape[-3])
        own_q = q.at[rows].get(mode="fill", fill_value=0, **rules)
        own_k, own_v = take_or_nan(k, layer, *where), take_or_nan(v, layer, *where)
        slopes = alibi_slopes if alibi_slopes is None or alibi_slopes.ndim == 1 else alibi_slopes[index]
        out, lse = attend(own_q, own_k, own_v, queries, keys, slopes, **scoring)
        pairs = zip(results, (out, lse.T), strict=True)
        return [result.at[rows].set(part, mode="drop", **rules) for result, part in pairs]

    @partial(jax.checkpoint, prevent_cse=False)  # So a derivative keeps no tile's scores or keys.
    def one_tile(results: list[jax.Array], tile: tuple[jax.Array, ...]) -> tuple[list[jax.Array], None]:
        if block_table is None or height < _LEAST_QUERIES_TO_BRANCH:
            return fill(height, results, *tile), None
        # Beside a prompt, most sequences of a paged call have one query or none.
        branches: list[Any] = [lambda results, *_: results, partial(fill, 1), partial(fill, height)]
        return jax.lax.switch(tile[-1].clip(0, 2), branches, results, *tile), None

    return jax.lax.scan(one_tile, results, (owners, cu_seqlens_q[owners] + skipped, remaining))[0]
