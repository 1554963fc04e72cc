"""Drafts with a smaller model that has the target's tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from infiniops_jax.engine.kv_cache import Cache, CacheLayout
from infiniops_jax.engine.paged_kv import DecodeBatch, PagedKV, PrefillBatch
from infiniops_jax.engine.protocol import kv_scales_of
from infiniops_jax.engine.speculation import history
from infiniops_jax.engine.speculation.drafter import Caches, Drafter, Pick, Sequences
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.engine.speculation.stored import Chunks, Stored
from infiniops_jax.engine.steps import StepFunctions


@dataclass(frozen=True, eq=False)
class ModelDrafter(Drafter):
    """It reads its tokens from the history, so it can sit steps out, and catch up when it next drafts."""

    lookahead: ClassVar[int] = 0
    catches_up: ClassVar[bool] = True
    draft_model: StepFunctions
    lacks_tokens: bool  # The target's vocabulary has more padding.

    @property
    def layouts(self) -> Sequence[CacheLayout]:
        return [history.HISTORY, self.draft_model.layout]

    def draft(
        self, arrays: list[jax.Array], target: Target, rows: Sequences, caches: Caches, count: int, pick: Pick
    ) -> tuple[jax.Array, Caches]:
        tokens, kv = caches
        weights, page_size = self.draft_model.tree.join(arrays), tokens[0][0].shape[1]
        # If all drafts of the step before held, it has not seen the last of them.
        page, offset = jnp.divmod((rows.lengths - 1).clip(0), page_size)
        pages = jnp.take_along_axis(rows.block_table, page[:, None], 1, mode="clip")[:, 0]
        last_stored = history.at_slots(tokens, pages * page_size + offset)
        batch, drafts = rows.batch(jnp.stack([last_stored, rows.tokens], 1), offset=-1), []
        for place in range(count):
            hidden, kv = self._forward(weights, batch, kv)
            last = hidden.reshape(len(rows.tokens), -1, hidden.shape[1])[:, -1]
            drafts.append(pick(place, self.draft_model.model.logits(weights, last), None))
            batch = rows.batch(drafts[-1][:, None], offset=place + 1)
        return jnp.stack(drafts, 1), [tokens, kv]

    def follow(
        self,
        arrays: list[jax.Array],
        target: Target,
        stored: Stored,
        streams: Sequence[jax.Array],
        states_before: Any,
        caches: Caches,
    ) -> tuple[None, Caches]:
        return None, [history.with_tokens(caches[0], stored), caches[1]]

    def catch_up(self, arrays: list[jax.Array], chunks: Chunks, caches: Caches) -> Caches:
        """Only the size of `chunks.tokens` counts."""
        tokens, kv = caches
        batch = chunks.batch(page_size=tokens[0][0].shape[1])
        batch = batch._replace(tokens=history.at_slots(tokens, batch.slots))
        return [tokens, self._forward(self.draft_model.tree.join(arrays), batch, kv)[1]]

    def _forward(
        self, weights: Any, batch: PrefillBatch | DecodeBatch, caches: list[Cache]
    ) -> tuple[jax.Array, list[Cache]]:
        own = self.draft_model
        kv = PagedKV(caches, batch, own.layout, own.ops, kv_scales_of(own.model, weights))
        tokens = batch.tokens.clip(0, own.model.vocab_size - 1) if self.lacks_tokens else batch.tokens
        hidden, kv = own.model.forward(weights, tokens, batch.positions, kv)
        return hidden, kv.caches
