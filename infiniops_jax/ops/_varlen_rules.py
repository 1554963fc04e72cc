"""How `flash_attn_varlen_func` is batched, and sharded over devices."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from infiniops_jax import providers
from infiniops_jax._primitive import Axes, Batch, differentiated_by_member
from infiniops_jax.ops._attend import sound_sequences
from infiniops_jax.ops._attention import BY_HEAD, CHECKPOINT_NAME
from infiniops_jax.ops._folding import Pool, as_query_heads, by_sequence
from infiniops_jax.ops._indexing import MAX_INDEX


def axes(return_lse: bool, **_: Any) -> Axes:
    # Not the tokens: where one sequence ends is known only at run time.
    per_head = dict.fromkeys(("alibi_slopes", "k_scale", "v_scale"), ("heads",))
    return Axes(dict.fromkeys(("k", "v", "q"), BY_HEAD) | per_head, [BY_HEAD] * (1 + return_lse))


class Members:
    """The sequences of a `vmap`'s members, end to end. A filler takes the rows between two members.

    Bad bounds would spoil every later member, so their sequences are emptied, and `marked` afterwards.
    """

    def __init__(self, batch: Batch, total_k: int | None) -> None:
        self._batch, self._total_q = batch, batch["q"].shape[-3]
        bounds = batch.stacked("cu_seqlens_q"), batch.stacked("cu_seqlens_k")
        self._sound = sound_sequences(*bounds, self._total_q, total_k)
        queries, self.keys = (jnp.where(self._sound, jnp.diff(each), 0) for each in bounds)
        self.query_bounds, self.first_keys = _running_totals(queries), bounds[1]

    def key_bounds(self, total_k: int) -> jax.Array:
        """Those of packed keys, within each member."""
        start = jnp.where(self._sound[:, :1].all(1, keepdims=True), self.first_keys[:, :1], 0)
        return start.clip(0, total_k) + _running_totals(self.keys)

    def queries(self) -> dict[str, jax.Array]:
        """The one call's `cu_seqlens_q`, and its slopes if they change."""
        first_rows = jnp.arange(self._batch.size, dtype=jnp.int32)[:, None] * self._total_q
        operands = {"cu_seqlens_q": (first_rows + self.query_bounds).ravel()}
        if (slopes := by_sequence(self._batch, "alibi_slopes", 1, self._sound.shape[1])) is not None:
            operands["alibi_slopes"] = _with_fillers(slopes)
        return operands

    def marked(self, result: jax.Array, bounds: jax.Array, axis: int, padding: float) -> jax.Array:
        """With `padding` in the rows along `axis` that are outside the bounds, or NaN after bad ones."""
        row, others = jnp.arange(result.shape[axis]), [i for i in range(1, result.ndim) if i != axis]
        is_after = row >= bounds[:, -1:]
        rest = jnp.where(is_after & ~self._sound.all(1, keepdims=True), jnp.nan, padding).astype(result.dtype)
        is_outside = is_after | (row < bounds[:, :1])
        return jnp.where(jnp.expand_dims(is_outside, others), jnp.expand_dims(rest, others), result)


def batched(batch: Batch) -> Sequence[jax.Array] | None:
    if batch.maps_only("q", "alibi_slopes"):
        return as_query_heads(batch, lse_axis=0)
    # A filler's rows would get gradients, and a table to shared keys has no backward pass.
    results = differentiated_by_member(batch, _end_to_end)
    return checkpoint_name(results, CHECKPOINT_NAME)  # A policy cannot see the call inside that.


def _end_to_end(batch: Batch) -> list[jax.Array] | None:
    if batch.maps("layer", "k_scale", "v_scale") or not (pool := Pool.of(batch, "k", "v")):
        return None
    members = Members(batch, pool.items if batch["block_table"] is None else None)
    if (changes := _join_keys(batch, pool, members)) is None:
        return None
    out, *lse = batch.bind(q=batch.joined("q"), **members.queries(), **changes)
    return [
        members.marked(batch.parted(out), members.query_bounds, 1, 0),
        *(members.marked(batch.parted(each, 1), members.query_bounds, 2, jnp.inf) for each in lse),
    ]


def _join_keys(batch: Batch, pool: Pool, members: Members) -> dict[str, Any] | None:
    """The operands that say where the keys are, or `None` if one call cannot reach them all."""
    operands, table, lengths = pool.operands, batch.stacked("block_table"), members.keys
    if table is None and batch.maps("k"):
        return {**operands, "cu_seqlens_k": (pool.first[:, None] + members.key_bounds(pool.items)).ravel()}
    if table is None:  # Running totals cannot go back to keys that the members share, but a table can.
        if providers.page_multiple(batch.application.implementation) > 1:
            return None
        operands = {name: jnp.expand_dims(batch[name], -3) for name in ("k", "v")}
        longest = min(batch["max_seqlen_k"], pool.items)
        table = members.first_keys[:, :-1, None] + jnp.arange(longest, dtype=jnp.int32)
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
