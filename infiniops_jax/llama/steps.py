"""The functions that run on the device. Each takes the state, donated, and returns the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from infiniops_jax.llama.batching import Chunk
from infiniops_jax.llama.config import Config
from infiniops_jax.llama.model import Cache, Decode, Operators, Prefill, Weights, forward


class State(NamedTuple):
    """All that a decode step needs, so that the host sends nothing and no buffer moves."""

    caches: list[Cache]
    block_table: jax.Array
    lengths: jax.Array  # Of each row's cached tokens.
    final_lengths: jax.Array  # A row that has reached its own is padding.
    tokens: jax.Array  # Each row's newest, which is not cached yet.
    logprobs: jax.Array


def prefill(config: Config, ops: Operators, weights: Weights, state: State, chunk: Chunk) -> State:
    *packed, completes = map(jnp.asarray, chunk)
    logits, caches = forward(config, ops, weights, Prefill._make([*packed, state.block_table]), state.caches)
    tokens, logprobs = _pick(ops, logits)
    return state._replace(
        caches=caches,
        tokens=jnp.where(completes, tokens, state.tokens),
        logprobs=jnp.where(completes, logprobs, state.logprobs),
    )


def decode(config: Config, ops: Operators, weights: Weights, state: State) -> State:
    running = state.lengths < state.final_lengths
    batch = Decode(state.tokens, state.lengths, jnp.where(running, state.lengths, -1), state.block_table)
    logits, caches = forward(config, ops, weights, batch, state.caches)
    tokens, logprobs = _pick(ops, logits)
    return state._replace(caches=caches, lengths=state.lengths + running, tokens=tokens, logprobs=logprobs)


def _pick(ops: Operators, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    tokens = ops.argmax(logits, -1).astype(jnp.int32)
    chosen = jnp.take_along_axis(logits, tokens[:, None], 1, mode="promise_in_bounds")
    return tokens, -jnp.log(jnp.exp(logits - chosen).sum(-1))


def report(spare: jax.Array, tokens: jax.Array, logprobs: jax.Array) -> jax.Array:
    """Copy a step's results into the donated `spare`, which the host can read steps later."""
    return spare.at[:].set(jnp.stack([tokens, logprobs.view(jnp.int32)]))
