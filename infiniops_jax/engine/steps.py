"""The functions that run on the device. Each takes the state, donated, and returns the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import infiniops_jax
from infiniops_jax.engine.batch_inputs import DecodeFeed, Draws, PrefillFeed, unpack
from infiniops_jax.models.config import Config
from infiniops_jax.models.llama import Cache, Decode, Operators, Prefill, Weights, forward


class State(NamedTuple):
    caches: list[Cache]
    # [steps, 2, max_rows]: the last steps' tokens and the bits of their log-probabilities, newest first.
    results: jax.Array


def prefill(
    config: Config, ops: Operators, like: PrefillFeed, weights: Weights, state: State, packed: jax.Array
) -> State:
    # The barrier has XLA copy the parts out, so that no operator notices when `packed` moves.
    feed = jax.lax.optimization_barrier(unpack(like, packed))
    batch = Prefill(_resolve(feed.tokens, state), *feed[1:-1])
    positions = feed.positions[feed.last_tokens]
    tokens, logprobs, caches = _next_tokens(config, ops, weights, batch, state.caches, feed.draws, positions)
    return State(caches, _results_with(tokens, logprobs, state))


def decode(
    config: Config, ops: Operators, weights: Weights, state: State, feed: DecodeFeed
) -> tuple[State, DecodeFeed]:
    """Also gives the feed of the step after, so that the host sends nothing while the rows stay."""
    batch = Decode(_resolve(feed.tokens, state), feed.lengths.clip(0), feed.lengths, feed.block_table)
    tokens, logprobs, caches = _next_tokens(
        config, ops, weights, batch, state.caches, feed.draws, batch.positions
    )
    next_feed = feed._replace(tokens=tokens, lengths=feed.lengths + (feed.lengths >= 0))
    return State(caches, _results_with(tokens, logprobs, state)), next_feed


def _resolve(tokens: jax.Array, state: State) -> jax.Array:
    return jnp.where(tokens < 0, state.results[0, 0].take(~tokens, mode="clip"), tokens)


@infiniops_jax.fuse
def _next_tokens(
    config: Config,
    ops: Operators,
    weights: Weights,
    batch: Prefill | Decode,
    caches: list[Cache],
    draws: Draws | None,
    positions: jax.Array,
) -> tuple[jax.Array, jax.Array, list[Cache]]:
    logits, caches = forward(config, ops, weights, batch, caches)
    tokens, logprobs = _pick(ops, logits, draws, positions)
    return tokens.astype(jnp.int32), logprobs, caches


def _pick(
    ops: Operators, logits: jax.Array, draws: Draws | None, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    if draws is None:
        return ops.argmax(logits, -1), jax.nn.log_softmax(logits).max(-1)
    seeds = jax.random.wrap_key_data(draws.seeds, impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(seeds, positions)
    return ops.sample(logits, keys, temperature=draws.temperature, top_k=draws.top_k, top_p=draws.top_p)


def _results_with(tokens: jax.Array, logprobs: jax.Array, state: State) -> jax.Array:
    spare_rows = state.results.shape[-1] - len(tokens)
    newest = jnp.pad(jnp.stack([tokens, logprobs.view(jnp.int32)]), [(0, 0), (0, spare_rows)])
    return jnp.concatenate([newest[None], state.results[:-1]])
