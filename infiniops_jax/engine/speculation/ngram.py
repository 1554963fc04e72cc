"""Drafts what followed an earlier occurrence of a sequence's last tokens."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from infiniops_jax.engine.kv_cache import CacheLayout
from infiniops_jax.engine.speculation import history
from infiniops_jax.engine.speculation.drafter import Caches, Drafter, Pick, Sequences
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.engine.speculation.stored import Stored

_HINDSIGHT_TOKENS = 32768  # The host searches so many in 0.1 ms.


@dataclass(frozen=True)
class NgramDrafter(Drafter):
    """The longest match of `shortest` to `longest` tokens counts, and of those the latest."""

    lookahead: ClassVar[int] = 0
    catches_up: ClassVar[bool] = False
    shortest: int
    longest: int

    @property
    def layouts(self) -> Sequence[CacheLayout]:
        return [history.HISTORY]

    def draft(
        self, arrays: list[jax.Array], target: Target, rows: Sequences, caches: Caches, count: int, pick: Pick
    ) -> tuple[jax.Array, Caches]:
        stored, newest = history.of_rows(caches[0], rows.block_table), rows.lengths[:, None]
        reach = stored.shape[1]
        places = jnp.arange(reach, dtype=jnp.int32)[None]

        def tokens_at(positions: jax.Array) -> jax.Array:
            earlier = jnp.take_along_axis(stored, positions.clip(0), 1, mode="clip")
            return jnp.where(positions == newest, rows.tokens[:, None], earlier)

        suffix = tokens_at(newest - jnp.arange(self.longest, dtype=jnp.int32)[None])
        matches, length = places < newest, jnp.zeros_like(stored)  # Of the match that ends at each place.
        for back in range(min(self.longest, reach)):
            shifted = jnp.pad(stored[:, : reach - back], [(0, 0), (back, 0)], constant_values=-1)
            matches &= shifted == suffix[:, back, None]
            length += matches
        length, end = jnp.divmod((length * reach + places).max(1, keepdims=True), reach)
        # A match near the end repeats its period.
        drafts = tokens_at(end + 1 + jnp.arange(count, dtype=jnp.int32)[None] % (newest - end).clip(1))
        return jnp.where(length >= self.shortest, drafts, -1), caches

    def would_have_held(self, tokens: "array[int]") -> bool:
        """Whether the first draft was the last of `tokens`, had there been one. It runs on the host."""
        size, text = tokens.itemsize, tokens[-_HINDSIGHT_TOKENS:].tobytes()
        for length in range(self.longest, self.shortest - 1, -1):
            suffix = text[-size * (length + 1) : -size]
            if (start := text.rfind(suffix, 0, -2 * size)) >= 0:
                return text.startswith(text[-size:], start + len(suffix))
        return False

    def follow(
        self,
        arrays: list[jax.Array],
        target: Target,
        stored: Stored,
        streams: Sequence[jax.Array],
        states_before: Any,
        caches: Caches,
    ) -> tuple[None, Caches]:
        return None, [history.with_tokens(caches[0], stored)]
