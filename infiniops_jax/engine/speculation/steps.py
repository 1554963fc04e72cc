"""The functions that run on the device when the engine speculates."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import infiniops_jax
from infiniops_jax.engine.batch_inputs import SamplingInputs, unpack_copies
from infiniops_jax.engine.paged_kv import DecodeBatch, PagedKV, PrefillBatch
from infiniops_jax.engine.protocol import kv_scales_of
from infiniops_jax.engine.sampler import SamplerTables
from infiniops_jax.engine.speculation.draft_model import ModelDrafter
from infiniops_jax.engine.speculation.drafter import Drafter, Sequences
from infiniops_jax.engine.speculation.inputs import CatchUpInputs, ChunkInputs, VerifyInputs
from infiniops_jax.engine.speculation.picking import plain_picker, sampler_picker
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.engine.speculation.state import NOT_DRAFTED, Slots, SpeculativeState, Verified, accept
from infiniops_jax.engine.speculation.stored import Chains, Chunks, Stored, positions_from
from infiniops_jax.engine.steps import StepFunctions, in_blocks, pick


class Arrays(NamedTuple):
    """The weights, as flat lists."""

    target: Any
    draft: Any


@dataclass(frozen=True, eq=False)
class SpeculativeSteps:
    """One device's steps. Those that give logits leave it to `pick_chains` to advance the rows."""

    plain: StepFunctions
    drafter: Drafter

    def prefill(self, like: ChunkInputs, arrays: Arrays, state: SpeculativeState, packed: jax.Array) -> Any:
        read = infiniops_jax.fuse(partial(self._read, True))
        state, picked, rows, _ = read(arrays, state, unpack_copies(like, packed))
        return _advanced(state, rows, picked)

    def prefill_logits(
        self, like: ChunkInputs, block: int, arrays: Arrays, state: SpeculativeState, packed: jax.Array
    ) -> Any:
        read = infiniops_jax.fuse(partial(self._read, False))
        state, logits, rows, hidden = read(arrays, state, unpack_copies(like, packed))
        return state, (logits, rows), in_blocks(hidden, block)

    def verify(self, drafts: int, arrays: Arrays, state: SpeculativeState, inputs: VerifyInputs) -> Any:
        state, picked, rows = infiniops_jax.fuse(partial(self._verify, drafts))(arrays, state, inputs, None)
        return _advanced(state, rows, picked)

    def verify_logits(
        self,
        drafts: int,
        arrays: Arrays,
        state: SpeculativeState,
        inputs: VerifyInputs,
        _outputs: Any,
        tables: SamplerTables,
    ) -> Any:
        """The outputs of the step before are donated, so that these have their addresses."""
        state, logits, rows = infiniops_jax.fuse(partial(self._verify, drafts))(arrays, state, inputs, tables)
        return state, (logits, rows)

    def catch_up(
        self, like: CatchUpInputs, tokens: int, arrays: Arrays, state: SpeculativeState, packed: jax.Array
    ) -> SpeculativeState:
        assert isinstance(self.drafter, ModelDrafter)
        inputs = unpack_copies(like, packed)
        starts = (state.slots.take(inputs.slots).lengths - inputs.distances).clip(0)
        chunks = Chunks(jnp.zeros(tokens, jnp.int32), starts, inputs.counts, inputs.block_table)
        caches = infiniops_jax.fuse(self.drafter.catch_up)(arrays.draft, chunks, state.draft_caches)
        return state._replace(draft_caches=caches)

    def _read(self, picks: bool, arrays: Arrays, state: SpeculativeState, inputs: ChunkInputs) -> Any:
        before, resumes = state.slots.take(inputs.slots), inputs.starts < 0
        # The rows that decode come first, so a token's place is its row.
        newest = jnp.pad(before.tokens, (0, len(inputs.tokens) - len(inputs.slots)))
        tokens = jnp.where(inputs.tokens < 0, newest, inputs.tokens)
        starts = jnp.where(resumes, before.lengths, inputs.starts)
        chunks = Chunks(tokens, starts, inputs.counts, inputs.block_table, resumes)
        batch, positions = chunks.batch(page_size=state.caches[0][0].shape[-3]), starts + inputs.counts - 1

        ending = (inputs.sampling, positions) if picks else None
        state, picked, states, hidden = self._run_target(arrays, state, batch, ending, chunks, before.states)
        states = None if states is None else states[batch.last_tokens, None]
        no_drafts = jnp.zeros((len(positions), 0), jnp.int32)
        rows = Verified(inputs.slots, positions, inputs.last_positions, no_drafts, states)
        return state, picked, rows, hidden

    def _verify(
        self,
        count: int,
        arrays: Arrays,
        state: SpeculativeState,
        inputs: VerifyInputs,
        tables: SamplerTables | None,
    ) -> Any:
        before, table = state.slots.take(inputs.slots), inputs.block_table
        positions = positions_from(before.lengths, 1 + count)
        newest, drafts = before.tokens[:, None], jnp.zeros((len(table), 0), jnp.int32)
        if count:
            drafts, state = self._draft(count, arrays, state, inputs, before, tables)
        chains = Chains(jnp.hstack([newest, jnp.where(drafts < 0, newest, drafts)]), before.lengths, table)
        # A model may have no position past its context, and tokens there are never kept.
        clipped = positions.ravel().clip(max=self.plain.model.context_length - 1)
        batch = DecodeBatch(chains.tokens.ravel(), clipped, before.lengths, table)

        sampling = jax.tree.map(lambda each: each.repeat(1 + count, 0), inputs.sampling)
        ending = None if tables else (sampling, positions.ravel())
        state, picked, states, _ = self._run_target(arrays, state, batch, ending, chains, before.states)
        states = None if states is None else states.reshape(*positions.shape, -1)
        return state, picked, Verified(inputs.slots, positions[:, 0], inputs.last_positions, drafts, states)

    def _draft(
        self,
        count: int,
        arrays: Arrays,
        state: SpeculativeState,
        inputs: VerifyInputs,
        before: Slots,
        tables: SamplerTables | None,
    ) -> tuple[jax.Array, SpeculativeState]:
        may_draft, given = inputs.may_draft > 0, (self.plain.ops, self.plain.model.vocab_size, before.lengths)
        pick_draft = sampler_picker(*given, tables) if tables else plain_picker(*given, inputs.sampling)
        lengths = jnp.where(may_draft, before.lengths, -1)
        rows = Sequences(before.tokens, lengths, before.states, inputs.block_table)
        target = self._target(arrays)
        drafts, caches = self.drafter.draft(arrays.draft, target, rows, state.draft_caches, count, pick_draft)
        drafts = jnp.where(may_draft[:, None] & (drafts >= 0), drafts, NOT_DRAFTED)
        return drafts, state._replace(draft_caches=caches)

    def _run_target(
        self,
        arrays: Arrays,
        state: SpeculativeState,
        batch: PrefillBatch | DecodeBatch,
        ending: tuple[SamplingInputs | None, jax.Array] | None,
        stored: Stored,
        states_before: Any,
    ) -> tuple[SpeculativeState, Any, jax.Array | None, jax.Array]:
        """With an `ending` it gives the tokens and their log-probabilities, and without one the logits."""
        target, ops = self._target(arrays), self.plain.ops
        kv = PagedKV(state.caches, batch, self.plain.layout, ops, kv_scales_of(*target))
        hidden, kv, streams = self.drafter.run_target(target, batch.tokens, batch.positions, kv)
        logits = target.model.logits(target.weights, batch.last_of_each(ops, hidden)).astype(jnp.float32)
        picked = pick(ops, logits, *ending) if ending else logits  # Here, so that it is in the target's run.
        states, caches = self.drafter.follow(
            arrays.draft, target, stored, streams, states_before, state.draft_caches
        )
        return state._replace(caches=kv.caches, draft_caches=caches), picked, states, hidden

    def _target(self, arrays: Arrays) -> Target:
        return Target(self.plain.model, self.plain.tree.join(arrays.target))


def _advanced(
    state: SpeculativeState, rows: Verified, picked: tuple[jax.Array, jax.Array]
) -> SpeculativeState:
    results, slots = accept(state.results, state.slots, rows, picked[0].astype(jnp.int32), picked[1])
    return state._replace(results=results, slots=slots)
