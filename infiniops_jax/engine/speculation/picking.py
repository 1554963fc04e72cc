"""Picks drafts, and the target's tokens that they are compared with.

A token is drawn from the seed and its position alone. So a draft is verified by drawing the target's own
token there and comparing, and the answer is the one that plain steps give. Drafts are drawn with the same
options and random numbers, which makes them agree far more often than independent draws would.
"""

from typing import Any

import jax
import jax.numpy as jnp

import infiniops_jax
from infiniops_jax.engine.batch_inputs import SamplingInputs
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.sampler import SamplerTables, is_field, padded_report
from infiniops_jax.engine.speculation.drafter import Pick
from infiniops_jax.engine.speculation.state import Slots, Verified, accept
from infiniops_jax.engine.steps import pick


def plain_picker(
    ops: Operators, vocabulary: int, positions: jax.Array, sampling: SamplingInputs | None
) -> Pick:
    """For a step that picks its own tokens. `positions` are those of the rows' newest."""

    def pick_draft(place: int, logits: jax.Array, ids: jax.Array | None) -> jax.Array:
        if ids is not None and sampling is None:
            return ids.take(ops.argmax(logits, -1), mode="clip")
        return pick(ops, _by_target_id(logits, ids, vocabulary), sampling, positions + place)[0].astype(
            jnp.int32
        )

    return pick_draft


def sampler_picker(ops: Operators, vocabulary: int, positions: jax.Array, tables: SamplerTables) -> Pick:
    """For a step that leaves its tokens to the sampler. It counts the drafts in a copy of its table."""
    counts_rows = (tables.options * is_field("counts_row")).sum(1, dtype=jnp.int32)
    counts = tables.counts.take(counts_rows, axis=0, mode="clip")
    own_rows = jnp.where(counts_rows < 0, -1, jnp.arange(len(counts), dtype=jnp.int32))
    options = _with_fields(tables.options, counts_row=own_rows, top_count=jnp.zeros_like(own_rows))

    def pick_draft(place: int, logits: jax.Array, ids: jax.Array | None) -> jax.Array:
        nonlocal counts
        own = _with_fields(options, position=positions + place)
        tokens, _, counts = ops.pick_tokens(
            _by_target_id(logits, ids, vocabulary), own, biases=tables.biases, counts=counts
        )
        return tokens[:, 0]

    return pick_draft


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
        own = _with_fields(options, position=rows.positions + place)
        own = jnp.where(is_field("counts_row") & ~holds[:, None], -1, own)
        *found, counts = pick_at(place, logits, own, counts)
        picked.append(found)
        if place < rows.drafts.shape[1]:
            holds &= rows.drafts[:, place] == found[0][:, 0]
    tokens, logprobs = (jnp.stack(each, 1).reshape(len(logits), -1) for each in zip(*picked, strict=True))
    report = padded_report(tokens, logprobs, carried[0])
    return accept(*carried, rows, tokens[:, 0], logprobs[:, 0]), options, counts, report


def _by_target_id(logits: jax.Array, ids: jax.Array | None, vocabulary: int) -> jax.Array:
    """A draft's logits as the target's would be laid out. A token's random numbers go with its id."""
    logits = logits.astype(jnp.float32)
    if ids is not None:
        return jnp.full((len(logits), vocabulary), -jnp.inf, jnp.float32).at[:, ids].set(logits, mode="drop")
    if (lacking := vocabulary - logits.shape[1]) > 0:
        return jnp.pad(logits, [(0, 0), (0, lacking)], constant_values=-jnp.inf)
    return logits[:, :vocabulary]


def _with_fields(options: jax.Array, **fields: jax.Array) -> jax.Array:
    for name, values in fields.items():
        options = jnp.where(is_field(name), values[:, None], options)
    return options
