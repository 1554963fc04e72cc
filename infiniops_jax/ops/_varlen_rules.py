"""How `flash_attn_varlen_func` is batched, and sharded over devices."""

from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax import providers
from infiniops_jax._primitive import Axes, Batch
from infiniops_jax.ops._attend import sound_sequences
from infiniops_jax.ops._attention import BY_HEAD
from infiniops_jax.ops._folding import Pool, as_query_heads, by_sequence
from infiniops_jax.ops._indexing import MAX_INDEX


def axes(return_lse: bool, **_: Any) -> Axes:
    # Not the tokens: where one sequence ends is known only at run time.
    per_head = dict.fromkeys(("alibi_slopes", "k_scale", "v_scale"), ("heads",))
    return Axes(dict.fromkeys(("k", "v", "q"), BY_HEAD) | per_head, [BY_HEAD] * (1 + return_lse))


def batched(batch: Batch) -> list[jax.Array] | None:
    """Packs the members end to end. A filler sequence takes the rows between one and the next."""
    if batch.maps_only("q", "alibi_slopes"):
        return as_query_heads(batch, lse_axis=0)
    if batch.maps("layer", "k_scale", "v_scale") or not (pool := Pool.of(batch, "k", "v")):
        return None
    query_bounds, key_bounds = batch.stacked("cu_seqlens_q"), batch.stacked("cu_seqlens_k")
    total_q, total_k = batch["q"].shape[-3], pool.items if batch["block_table"] is None else None

    # Bad bounds would spoil every later member, so their sequences are emptied, and marked below.
    sound = sound_sequences(query_bounds, key_bounds, total_q, total_k)
    queries, keys = (jnp.where(sound, jnp.diff(bounds), 0) for bounds in (query_bounds, key_bounds))
    if (changes := _join_keys(batch, pool, key_bounds, keys)) is None:
        return None
    if (slopes := by_sequence(batch, "alibi_slopes", 1, sound.shape[1])) is not None:
        changes["alibi_slopes"] = _with_fillers(slopes)
    ends, first_rows = _running_totals(queries), jnp.arange(batch.size, dtype=jnp.int32)[:, None] * total_q
    out, *lse = batch.bind(q=batch.joined("q"), cu_seqlens_q=(first_rows + ends).ravel(), **changes)

    covered, all_sound = jnp.arange(total_q) < ends[:, -1:], sound.all(1, keepdims=True)

    def mark(result: jax.Array, axes: tuple[int, ...], padding: float) -> jax.Array:
        rest = jnp.where(all_sound, padding, jnp.nan).astype(result.dtype)
        return jnp.where(jnp.expand_dims(covered, axes), result, jnp.expand_dims(rest, axes))

    return [mark(batch.parted(out), (2, 3), 0), *(mark(batch.parted(x, 1), (1,), jnp.inf) for x in lse)]


def _join_keys(batch: Batch, pool: Pool, bounds: jax.Array, lengths: jax.Array) -> dict[str, Any] | None:
    """The operands that say where the keys are, or `None` if one call cannot reach them all."""
    operands, table = pool.operands, batch.stacked("block_table")
    if table is None and batch.maps("k"):
        starts = pool.first[:, None] + bounds[:, :1].clip(0, pool.items)
        return {**operands, "cu_seqlens_k": (starts + _running_totals(lengths)).ravel()}
    if table is None:  # Running totals cannot go back to keys that the members share, but a table can.
        if providers.page_multiple(batch.application.implementation) > 1:
            return None
        operands = {name: jnp.expand_dims(batch[name], -3) for name in ("k", "v")}
        longest = min(batch["max_seqlen_k"], pool.items)
        table = bounds[:, :-1, None] + jnp.arange(longest, dtype=jnp.int32)
    else:
        longest = min(batch["max_seqlen_k"], table.shape[-1] * batch["k"].shape[-3])
    if lengths.size * (longest + 1) > MAX_INDEX:
        return None
    lengths = _with_fillers(jnp.minimum(lengths, longest + 1))  # One that is too long stays so.
    return {
        **operands,
        "cu_seqlens_k": _running_totals(lengths),
        "block_table": _with_fillers(pool.locate(table)),
    }


def _running_totals(lengths: jax.Array) -> jax.Array:
    return jnp.cumulative_sum(lengths, axis=-1, dtype=jnp.int32, include_initial=True)


def _with_fillers(by_sequence: jax.Array) -> jax.Array:
    """`[members, sequences, ...]` end to end, with an entry of zeros between two members."""
    padded = jnp.pad(by_sequence, [(0, 0), (0, 1)] + [(0, 0)] * (by_sequence.ndim - 2))
    return jax.lax.collapse(padded, 0, 2)[:-1]
