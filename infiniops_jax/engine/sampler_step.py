"""The sampler's program, which picks tokens from a step's logits with the options that the plain steps lack.

It is apart from the model's step, so another mix of options compiles only this, which is small.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from infiniops_jax.engine import logits as process
from infiniops_jax.engine.batch_inputs import SamplingInputs, unpack
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.steps import pick, results_with


class Penalties(NamedTuple):
    """Each row's penalties."""

    slots: Any  # Its row of the table of counts. Any will do for a row with no penalty.
    counted_slots: Any  # The same, but past the table's end unless the row's new token counts.
    repetition: Any
    presence: Any
    frequency: Any


class Biases(NamedTuple):
    """What is added to single logits, for all rows together."""

    rows: Any  # Past the last row for padding.
    tokens: Any
    values: Any
    ends: Any  # The first position that is left alone.


class SamplerInputs(NamedTuple):
    """The options of a step's rows. A part is `None` if no row uses it."""

    positions: Any
    sampling: SamplingInputs | None
    min_p: Any
    penalties: Penalties | None
    biases: Biases | None


class Reported(NamedTuple):
    """Which log-probabilities a step gives."""

    top_count: int
    is_processed: bool
    is_filtered: bool  # They are processed, and a row has `top_k` or `top_p`.


class SamplerState(NamedTuple):
    """The arrays that one call hands to the next. They are donated, so that their addresses stay."""

    results: Any  # As in `DeviceState`.
    packed: Any  # The `SamplerInputs`.
    counts: Any  # [slots, vocabulary], as `penalised` takes them.
    top: Any  # [max_rows, 2, 20]: the best tokens, and the bits of their log-probabilities.


def sampler_step(
    ops: Operators,
    like: SamplerInputs,
    reported: Reported,
    state: SamplerState,
    logits: jax.Array,
    masks: jax.Array | None,
) -> SamplerState:
    """The order is vLLM's: the grammar's mask, biases, penalties, temperature, `min_p`, `top_k`, `top_p`."""
    positions, sampling, min_p, penalties, biases = unpack(like, state.packed)
    is_sound, counts, top = jnp.isfinite(logits.max(-1)), state.counts, state.top
    raw = logits = logits if masks is None else process.masked(logits, masks)
    if biases:
        is_over = positions.take(biases.rows, mode="clip") >= biases.ends
        logits = logits.at[biases.rows, biases.tokens].add(jnp.where(is_over, 0, biases.values), mode="drop")
    if penalties:
        logits = process.penalised(logits, counts.take(penalties.slots, 0, mode="clip"), *penalties[2:])
    if sampling and min_p is not None:
        logits = process.above_min_p(logits, sampling.temperature, min_p)
    tokens = pick(ops, logits, sampling, positions)[0].astype(jnp.int32)
    if penalties:
        counts = counts.at[penalties.counted_slots, tokens].add(2, mode="drop")

    shown = _distribution(logits, tokens, sampling, reported.is_filtered) if reported.is_processed else raw
    found = process.with_best(ops, shown, tokens, reported.top_count)
    logprobs = found[:, 1, 0].view(jnp.float32)
    if biases or masks is not None:
        has_choice = jnp.take_along_axis(logits, tokens[:, None], 1, mode="clip")[:, 0] > -jnp.inf
        logprobs = jnp.where(has_choice, logprobs, -jnp.inf)
    if reported.top_count:
        top = jax.lax.dynamic_update_slice(top, found[:, :, 1:], (0, 0, 0))
    results = results_with(tokens, jnp.where(is_sound, logprobs, jnp.nan), state.results)
    # `positions` comes first in `packed`. With this, the host sends nothing while the rows stay the same.
    return SamplerState(results, state.packed.at[: len(positions)].add(1), counts, top)


def _distribution(
    logits: jax.Array, tokens: jax.Array, sampling: SamplingInputs | None, is_filtered: bool
) -> jax.Array:
    """The logits of the distribution that `tokens` were drawn from."""
    if sampling is None:
        return logits
    logits = process.tempered(logits, sampling.temperature)
    if not is_filtered:
        return logits
    # `sample` adds in another order, so at the very edge of top-p it may keep one more token.
    was_drawn = jnp.arange(logits.shape[1], dtype=jnp.int32)[None] == tokens[:, None]
    is_kept = process.kept_by_filters(logits, sampling.top_k, sampling.top_p) | was_drawn
    return jnp.where(is_kept, logits, -jnp.inf)
