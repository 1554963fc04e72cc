"""The functions that run on the device when the engine speculates.

A token is drawn from the seed and its position alone. So a draft is verified by drawing the target's own
token there and comparing, and the answer is the one that plain steps give. Drafts are drawn with the same
random numbers, which makes them agree far more often than independent draws would.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import infiniops_jax
from infiniops_jax.engine.batch_inputs import SamplingInputs, unpack
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.paged_kv import DecodeBatch, PagedKV, PrefillBatch
from infiniops_jax.engine.protocol import kv_scales_of
from infiniops_jax.engine.sampler import is_field, padded_report
from infiniops_jax.engine.speculation.draft_model import ModelDrafter
from infiniops_jax.engine.speculation.drafter import Drafter, Sequences
from infiniops_jax.engine.speculation.inputs import CatchUpInputs, ChunkInputs, VerifyInputs
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.engine.speculation.state import NOT_DRAFTED, Slots, SpeculativeState, Verified, accept
from infiniops_jax.engine.speculation.stored import Chains, Chunks, Stored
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
    context_length: int

    def prefill(self, like: ChunkInputs, arrays: Arrays, state: SpeculativeState, packed: jax.Array) -> Any:
        state, picked, rows, _ = infiniops_jax.fuse(partial(self._read, True))(
            arrays, state, _parts(like, packed)
        )
        return _advanced(state, rows, picked)

    def prefill_logits(
        self, like: ChunkInputs, block: int, arrays: Arrays, state: SpeculativeState, packed: jax.Array
    ) -> Any:
        read = infiniops_jax.fuse(partial(self._read, False))
        state, logits, rows, hidden = read(arrays, state, _parts(like, packed))
        return state, (logits, rows), in_blocks(hidden, block)

    def verify(self, drafts: int, arrays: Arrays, state: SpeculativeState, inputs: VerifyInputs) -> Any:
        state, picked, rows = infiniops_jax.fuse(partial(self._verify, True, drafts))(arrays, state, inputs)
        return _advanced(state, rows, picked)

    def verify_logits(
        self, drafts: int, arrays: Arrays, state: SpeculativeState, inputs: VerifyInputs, _outputs: Any
    ) -> Any:
        """The outputs of the step before are donated, so that these have their addresses."""
        state, logits, rows = infiniops_jax.fuse(partial(self._verify, False, drafts))(arrays, state, inputs)
        return state, (logits, rows)

    def catch_up(
        self, like: CatchUpInputs, tokens: int, arrays: Arrays, state: SpeculativeState, packed: jax.Array
    ) -> SpeculativeState:
        assert isinstance(self.drafter, ModelDrafter)
        inputs = _parts(like, packed)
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
        return (
            state,
            picked,
            Verified(inputs.slots, positions, inputs.last_positions, no_drafts, states),
            hidden,
        )

    def _verify(
        self, picks: bool, count: int, arrays: Arrays, state: SpeculativeState, inputs: VerifyInputs
    ) -> Any:
        before, table = state.slots.take(inputs.slots), inputs.block_table
        positions = before.lengths.clip(0)[:, None] + jnp.arange(1 + count, dtype=jnp.int32)
        newest, drafts = before.tokens[:, None], jnp.zeros((len(table), 0), jnp.int32)
        if count:
            drafts, state = self._draft(count, arrays, state, inputs, before, positions)
        chains = Chains(jnp.hstack([newest, jnp.where(drafts < 0, newest, drafts)]), before.lengths, table)
        # A model may have no position past its context, and tokens there are never kept.
        clipped = positions.ravel().clip(max=self.context_length - 1)
        batch = DecodeBatch(chains.tokens.ravel(), clipped, before.lengths, table)

        sampling = jax.tree.map(lambda each: each.repeat(1 + count, 0), inputs.sampling)
        ending = (sampling, positions.ravel()) if picks else None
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
        positions: jax.Array,
    ) -> tuple[jax.Array, SpeculativeState]:
        may_draft, vocabulary = inputs.may_draft > 0, self.plain.model.vocab_size

        def pick_draft(place: int, logits: jax.Array, ids: jax.Array | None) -> jax.Array:
            return _pick_draft(self.plain.ops, vocabulary, logits, ids, inputs.sampling, positions[:, place])

        rows = Sequences(
            before.tokens, jnp.where(may_draft, before.lengths, -1), before.states, inputs.block_table
        )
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


def pick_chains(
    ops: Operators,
    is_processed: bool,
    carried: tuple[jax.Array, Slots],
    options: jax.Array,
    counts: jax.Array,
    outputs: tuple[jax.Array, Verified],
    masks: jax.Array,
    biases: jax.Array,
) -> Any:
    """The sampler's program. It picks a place at a time, since penalties count the tokens before."""
    logits, rows = outputs
    holds, picked = jnp.ones(len(options), bool), []

    @infiniops_jax.fuse
    def pick_at(place: int, logits: jax.Array, options: jax.Array, counts: jax.Array) -> Any:
        own = logits.reshape(len(options), -1, logits.shape[1])[:, place]
        return ops.pick_tokens(
            own, options, masks=masks, biases=biases, counts=counts, processed=is_processed
        )

    for place in range(1 + rows.drafts.shape[1]):
        own = jnp.where(is_field("position"), rows.positions[:, None] + place, options)
        own = jnp.where(is_field("counts_row") & ~holds[:, None], -1, own)
        *found, counts = pick_at(place, logits, own, counts)
        picked.append(found)
        if place < rows.drafts.shape[1]:
            holds &= rows.drafts[:, place] == found[0][:, 0]
    tokens, logprobs = (jnp.stack(each, 1).reshape(len(logits), -1) for each in zip(*picked, strict=True))
    report = padded_report(tokens, logprobs, carried[0])
    return accept(*carried, rows, tokens[:, 0], logprobs[:, 0]), options, counts, report


def _parts(like: Any, packed: jax.Array) -> Any:
    # The barrier has XLA copy the parts out, so that no operator notices when `packed` moves.
    return jax.lax.optimization_barrier(unpack(like, packed))


def _advanced(
    state: SpeculativeState, rows: Verified, picked: tuple[jax.Array, jax.Array]
) -> SpeculativeState:
    results, slots = accept(state.results, state.slots, rows, picked[0].astype(jnp.int32), picked[1])
    return state._replace(results=results, slots=slots)


def _pick_draft(
    ops: Operators,
    vocabulary: int,
    logits: jax.Array,
    ids: jax.Array | None,
    sampling: SamplingInputs | None,
    positions: jax.Array,
) -> jax.Array:
    logits = logits.astype(jnp.float32) if ids is not None else logits[:, :vocabulary].astype(jnp.float32)
    if ids is not None and sampling is not None:  # A token's random numbers go with its id.
        ruled_out = jnp.full((len(logits), vocabulary), -jnp.inf, jnp.float32)
        logits, ids = ruled_out.at[:, ids].set(logits, mode="drop"), None
    tokens = pick(ops, logits, sampling, positions)[0].astype(jnp.int32)
    return tokens if ids is None else ids.take(tokens, mode="clip")
