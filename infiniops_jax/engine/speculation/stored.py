"""The tokens that a step stores, and where they go in the pages."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from infiniops_jax.engine.batch_inputs import PrefillInputs
from infiniops_jax.engine.paged_kv import PrefillBatch


class Chunks(NamedTuple):
    """Any number of tokens for each row, end to end."""

    tokens: jax.Array
    starts: jax.Array
    counts: jax.Array  # 0 for the rows of padding, which are last.
    block_table: jax.Array
    resumes: Any = None  # Whether an earlier step computed the position before each row's first.

    def batch(self, page_size: int) -> PrefillBatch:
        ends = jnp.where(self.counts > 0, self.starts + self.counts, 0)
        inputs = PrefillInputs(self.tokens, _bounds(self.counts), _bounds(ends), self.block_table, None)
        return PrefillBatch.of(inputs, page_size)

    def lagging_batch(self, page_size: int) -> PrefillBatch:
        """The same tokens, each a position earlier.

        A row that does not resume begins its sequence, or has that earlier position from the prefix cache.
        """
        batch = self._replace(starts=self.starts - 1).batch(page_size)
        return batch._replace(
            slots=jnp.where((self._is_first() & ~self.resumes[None]).any(1), -1, batch.slots)
        )

    def lagging(self, states: jax.Array, before: jax.Array) -> jax.Array:
        """For each token, the state of the position before. `before` has those for the rows' first."""
        is_first = self._is_first()
        firsts = jnp.where(self.resumes[:, None], before, 0)[is_first.argmax(1)]
        return jnp.where(is_first.any(1, keepdims=True), firsts, jnp.roll(states, 1, 0))

    def _is_first(self) -> jax.Array:
        """`[tokens, rows]`."""
        places = jnp.arange(len(self.tokens), dtype=jnp.int32)
        return (places[:, None] == _bounds(self.counts)[None, :-1]) & (self.counts[None] > 0)


class Chains(NamedTuple):
    """As many tokens for each row. It has the methods of `Chunks`, which then need no search."""

    tokens: jax.Array  # [rows, count].
    starts: jax.Array  # -1 for the rows of padding, which are last.
    block_table: jax.Array

    def batch(self, page_size: int) -> PrefillBatch:
        return self._batch(self.starts, page_size)

    def lagging_batch(self, page_size: int) -> PrefillBatch:
        return self._batch(self.starts - 1, page_size)

    def lagging(self, states: jax.Array, before: jax.Array) -> jax.Array:
        if len(states) == len(before):
            return before
        earlier = states.reshape(*self.tokens.shape, -1)[:, :-1]
        return jnp.concatenate([before[:, None], earlier], 1).reshape(states.shape)

    def _batch(self, starts: jax.Array, page_size: int) -> PrefillBatch:
        count, is_real = self.tokens.shape[1], starts >= 0
        positions = positions_from(starts, count)
        pages = jnp.take_along_axis(self.block_table, positions // page_size, 1, mode="clip")
        slots = jnp.where(is_real[:, None], pages * page_size + positions % page_size, -1)
        queries, keys = _bounds(is_real * jnp.int32(count)), _bounds(is_real * (starts + count))
        flat = self.tokens.ravel(), positions.ravel(), slots.ravel()
        return PrefillBatch(*flat, queries, keys, queries[1:] - 1, self.block_table)


Stored = Chunks | Chains


def positions_from(starts: jax.Array, count: int) -> jax.Array:
    """`[rows, count]`. A row of padding has those from 0."""
    return starts.clip(0)[:, None] + jnp.arange(count, dtype=jnp.int32)[None]


def _bounds(counts: jax.Array) -> jax.Array:
    return jnp.cumulative_sum(counts, dtype=jnp.int32, include_initial=True)
