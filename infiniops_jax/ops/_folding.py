"""Ways to make one call of a `vmap` over tables, caches and query heads."""

import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Batch
from infiniops_jax.ops._indexing import MAX_INDEX, in_range


@dataclass(frozen=True)
class Pool:
    """The tables or caches of a `vmap`'s members, joined along the axis that indices pick from."""

    operands: dict[str, Any]  # Those that changed.
    items: int  # How many rows or pages a member has, in one layer.
    first: jax.Array  # `[members]`: where each member's own begin.

    @classmethod
    def of(cls, batch: Batch, *names: str, slots_per_item: int = 1) -> Self | None:
        """`None` if only some are mapped, or if int32 could not index them all."""
        layer = batch.application.operands.get("layer")
        shape, inner = batch[names[0]].shape, 0 if layer is None else 1
        if not batch.maps(*names):
            return cls({}, shape[inner], jnp.zeros(batch.size, jnp.int32))
        total, items = math.prod(shape[: inner + 2]), shape[inner + 1]
        if not batch.mapped.issuperset(names) or total * slots_per_item > MAX_INDEX:
            return None
        # The layers join the pool too, since moving the members' axis behind theirs would be a copy.
        operands = {name: batch[name].reshape(*[1] * inner, total, *shape[inner + 2 :]) for name in names}
        if names[0] in batch.application.written:  # Or XLA copies a donated cache as it reshapes it.
            operands = jax.lax.optimization_barrier(operands)
        first = jnp.arange(batch.size, dtype=jnp.int32) * (total // batch.size)
        if layer is not None:
            known = in_range(layer, shape[1])
            operands["layer"] = jnp.where(known, jnp.zeros_like(layer), -1)
            first += jnp.where(known, layer, 0) * items
        return cls(operands, items, first)

    def locate(self, indices: jax.Array, slots_per_item: int = 1) -> jax.Array:
        """Where `[members, ...]` indices point in the pool. A bad one becomes -1, and so stays bad."""
        if not self.operands:
            return indices
        first = jnp.expand_dims(self.first, range(1, indices.ndim)) * slots_per_item
        return jnp.where(in_range(indices, self.items * slots_per_item), first + indices, -1)


def as_query_heads(batch: Batch, lse_axis: int) -> list[jax.Array]:
    """Attention whose members differ only in `q` and the slopes: more heads for each KV head."""

    def join(array: jax.Array, axis: int) -> jax.Array:
        return jax.lax.collapse(jnp.moveaxis(array, 0, axis), axis - 1, axis + 1)

    def part(result: jax.Array, axis: int) -> jax.Array:
        shape = (*result.shape[:axis], q.shape[-2], batch.size, *result.shape[axis + 1 :])
        return jnp.moveaxis(result.reshape(shape), axis + 1, 0)

    q, slopes = batch.stacked("q"), batch.stacked("alibi_slopes")
    slopes = None if slopes is None else join(slopes, slopes.ndim - 1)
    out, *rest = batch.bind(q=join(q, q.ndim - 2), alibi_slopes=slopes)
    if batch["return_lse"]:
        rest[0] = part(rest[0], lse_axis)
    return [part(out, out.ndim - 2), *rest]


def by_sequence(batch: Batch, name: str, rank: int, sequences: int) -> jax.Array | None:
    """An operand with `rank` axes for each sequence, as `[members, sequences, ...]`.

    It is `None` if the operand serves every sequence as it is.
    """
    if batch[name] is None or batch[name].ndim == rank:
        return None
    operand = batch.stacked(name)
    operand = operand[:, None] if operand.ndim == rank + 1 else operand
    return jnp.broadcast_to(operand, (batch.size, sequences, *operand.shape[2:]))
