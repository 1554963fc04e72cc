"""What the speculative steps ask of a method of drafting."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from infiniops_jax.engine.kv_cache import Cache, CacheLayout
from infiniops_jax.engine.paged_kv import DecodeBatch
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.engine.speculation.stored import Stored, positions_from

Caches = list[list[Cache]]  # For each of a drafter's layouts.
# Gives the target's id of each row's draft at a place of the chain. It takes a draft's logits, and the
# target's id for each of them if the vocabularies differ.
Pick = Callable[[int, jax.Array, jax.Array | None], jax.Array]


class Sequences(NamedTuple):
    """The rows of a decode step, before it."""

    tokens: jax.Array  # The newest.
    lengths: jax.Array  # Of the stored tokens. -1 for a row that gets no drafts.
    states: Any
    block_table: jax.Array

    def batch(self, tokens: jax.Array, offset: int) -> DecodeBatch:
        """For `[rows, n]` tokens, the first of which is `offset` after the newest."""
        lengths = jnp.where(self.lengths < 0, -1, self.lengths + offset)
        positions = positions_from(lengths, tokens.shape[1])
        return DecodeBatch(tokens.ravel(), positions.ravel(), lengths, self.block_table)


class Drafter(Protocol):
    """One device's part of a method. It holds no array, and its caches have the target's pages."""

    lookahead: ClassVar[int]  # What it stores for a position also depends on this many tokens after it.
    catches_up: ClassVar[bool]  # It has `catch_up`, for the tokens of the steps that it sat out.

    @property
    def layouts(self) -> Sequence[CacheLayout]: ...

    def run_target(
        self, target: Target, tokens: jax.Array, positions: jax.Array, kv: Any
    ) -> tuple[jax.Array, Any, Sequence[jax.Array]]:
        """The target's `forward`, with the streams for `follow`."""
        hidden, kv = target.model.forward(target.weights, tokens, positions, kv)
        return hidden, kv, ()

    def draft(
        self, arrays: list[jax.Array], target: Target, rows: Sequences, caches: Caches, count: int, pick: Pick
    ) -> tuple[jax.Array, Caches]:
        """The `[rows, count]` tokens after each row's newest. They are negative if it has no guess."""

    def follow(
        self,
        arrays: list[jax.Array],
        target: Target,
        stored: Stored,
        streams: Sequence[jax.Array],
        states_before: Any,
        caches: Caches,
    ) -> tuple[jax.Array | None, Caches]:
        """Take what the target has stored. Gives a state for each token, if the slots have states.

        `states_before` has each row's state from its slot.
        """
