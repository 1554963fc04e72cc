"""What the device knows of each running request, and how a step's tokens advance it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from infiniops_jax.engine.steps import results_with

# In a step's results, they stand for the tokens after a row's last one.
REJECTED, NOT_DRAFTED = -1, -2


class Slots(NamedTuple):
    """Each array has an entry for each slot. A running request has one of its own."""

    tokens: Any  # The newest, which is not stored yet.
    lengths: Any  # Of the stored tokens.
    states: Any  # For an EAGLE head, that of the last stored token. Otherwise `None`.

    def take(self, slots: jax.Array) -> "Slots":
        """A slot out of range is a row of padding, whose length is -1."""
        return Slots(
            self.tokens.take(slots, fill_value=0),
            self.lengths.take(slots, fill_value=-1),
            None if self.states is None else self.states.take(slots, axis=0, fill_value=0),
        )


class SpeculativeState(NamedTuple):
    """The arrays that one step hands to the next. The first two are as in `DeviceState`."""

    caches: Any
    results: Any  # A row's tokens are side by side: one, and one more for each draft.
    slots: Any
    draft_caches: Any  # A list of `Cache` for each of the drafter's layouts.


class Verified(NamedTuple):
    """What a step knows of its rows before their tokens are picked."""

    slots: Any
    positions: Any  # Of the first token that has logits.
    last_positions: Any  # Of the last token that the request may have.
    drafts: Any  # [rows, drafts], or `NOT_DRAFTED`.
    states: Any  # For an EAGLE head, [rows, 1 + drafts, width].


def accept(
    results: jax.Array, slots: Slots, rows: Verified, tokens: jax.Array, logprobs: jax.Array
) -> tuple[jax.Array, Slots]:
    """Keep each row's drafts for as long as they are the target's own `tokens`, and one token more."""
    tokens = tokens.reshape(len(rows.slots), -1)
    holds, accepted = jnp.ones(len(tokens), bool), jnp.zeros(len(tokens), jnp.int32)
    shown = [tokens[:, 0]]
    for place, draft in enumerate(rows.drafts.T):
        holds &= draft == tokens[:, place]
        accepted += holds
        shown.append(jnp.where(holds, tokens[:, place + 1], jnp.minimum(draft, REJECTED)))

    def put(array: jax.Array, values: jax.Array) -> jax.Array:
        return array.at[rows.slots].set(values, mode="drop")

    last = jnp.arange(len(tokens), dtype=jnp.int32), accepted
    return results_with(jnp.stack(shown, 1).ravel(), logprobs.ravel(), results), Slots(
        put(slots.tokens, tokens[last]),
        put(slots.lengths, jnp.minimum(rows.positions + 1 + accepted, rows.last_positions)),
        None if slots.states is None else put(slots.states, rows.states[last]),
    )
