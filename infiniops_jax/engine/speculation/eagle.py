"""Drafts with an EAGLE head, which goes on from the target's own states.

The head's position `i` pairs the state of position `i` with token `i + 1`. So its cache is one position
behind the target's, and a slot keeps the state that still waits for its token.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from infiniops_jax.engine.kv_cache import Cache, CacheLayout
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.paged_kv import DecodeBatch, PagedKV, PrefillBatch
from infiniops_jax.engine.speculation.drafter import Caches, Drafter, Pick, Sequences
from infiniops_jax.engine.speculation.protocol import EagleHead, Target
from infiniops_jax.engine.speculation.stored import Stored
from infiniops_jax.engine.weights import WeightTree


@dataclass(frozen=True, eq=False)
class EagleDrafter(Drafter):
    """The target's states are not kept, so the head stores its keys in every step, drafts or none."""

    lookahead: ClassVar[int] = 1
    catches_up: ClassVar[bool] = False
    head: EagleHead
    tree: WeightTree
    layout: CacheLayout
    ops: Operators

    @property
    def layouts(self) -> Sequence[CacheLayout]:
        return [self.layout]

    def run_target(
        self, target: Target, tokens: jax.Array, positions: jax.Array, kv: Any
    ) -> tuple[jax.Array, Any, Sequence[jax.Array]]:
        return run_with_streams(target, self.head.target_layers, tokens, positions, kv)

    def draft(
        self, arrays: list[jax.Array], target: Target, rows: Sequences, caches: Caches, count: int, pick: Pick
    ) -> tuple[jax.Array, Caches]:
        weights, (kv,), states, chain = self.tree.join(arrays), caches, rows.states, [rows.tokens]
        for place in range(count):
            batch = rows.batch(chain[-1][:, None], offset=place - 1)
            states, kv = self._forward(weights, target, batch, states, kv)
            logits = self.head.logits(weights, target, states)
            chain.append(pick(place, logits, self.head.target_ids(weights)))
        return jnp.stack(chain[1:], 1), [kv]

    def follow(
        self,
        arrays: list[jax.Array],
        target: Target,
        stored: Stored,
        streams: Sequence[jax.Array],
        states_before: Any,
        caches: Caches,
    ) -> tuple[jax.Array, Caches]:
        weights, (kv,) = self.tree.join(arrays), caches
        states = self.head.from_target(weights, streams)
        batch, lagging = stored.lagging_batch(kv[0][0].shape[-3]), stored.lagging(states, states_before)
        # Nothing reads the output, so all that follows the last layer's keys and values is dropped.
        return states, [self._forward(weights, target, batch, lagging, kv)[1]]

    def _forward(
        self,
        weights: Any,
        target: Target,
        batch: PrefillBatch | DecodeBatch,
        states: jax.Array,
        caches: list[Cache],
    ) -> tuple[jax.Array, list[Cache]]:
        kv = PagedKV(caches, batch, self.layout, self.ops)
        states, kv = self.head.forward(weights, target, batch.tokens, states, batch.positions, kv)
        return states, kv.caches


def run_with_streams(
    target: Target, layers: tuple[int, ...], tokens: jax.Array, positions: jax.Array, kv: Any
) -> tuple[jax.Array, Any, Sequence[jax.Array]]:
    if layers:
        return target.model.forward_with_streams(target.weights, tokens, positions, kv, layers)
    hidden, kv = target.model.forward(target.weights, tokens, positions, kv)
    return hidden, kv, [hidden]
