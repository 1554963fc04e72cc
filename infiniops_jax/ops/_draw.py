"""The draw of one token from one row of logits, in plain `jax.numpy`. The kernels make the same one.

A token's weight is `exp((logit - largest) / temperature)`, and a set's mass is the sum of its weights.
"""

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.ops.argmax import first_largest

_CHUNK = 256  # `Sample::kChunk`.
_TINY = np.finfo(np.float32).tiny


def as_threefry(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def draw(
    logits: jax.Array, key: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The token and its log-probability. `key` is two words."""
    logits = logits.astype(jnp.float32)
    best = first_largest(logits, "int32")
    largest = jax.lax.stop_gradient(logits[best])
    is_valid = jnp.isfinite(largest) & (temperature >= 0) & (top_k >= 0) & (top_p > 0) & (top_p <= 1)
    is_greedy = ~is_valid | (temperature < _TINY) | (top_k == 1) | (top_p < _TINY)

    # The scale is never 0, which would turn a logit of -inf into NaN.
    weights = jnp.exp((logits - largest) * (1 / jnp.minimum(temperature, 2.0**120)))
    ranks = ranks_of(logits)
    weights = jnp.where(~is_greedy & _is_in_top(ranks, jnp.where(is_greedy, 0, top_k)), weights, 0)
    weights, top_p = jax.lax.stop_gradient((weights, top_p))
    token = _draw_from_nucleus(weights, ranks, key, top_p, best)
    logprob = logits[token] - largest - jnp.log(_sum(jnp.exp(logits - largest)))
    return token, jnp.where(is_valid, logprob, jnp.nan)


def ranks_of(logits: jax.Array) -> jax.Array:
    """Integers in the same order, with -0 equal to +0."""
    bits = jax.lax.bitcast_convert_type(logits, jnp.int32)
    return jnp.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def _is_in_top(ranks: jax.Array, k: jax.Array) -> jax.Array:
    """Bisects for the k-th highest rank, and keeps as many of its ties as there is room for."""

    def halve(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low | high) - ((low ^ high) >> 1)  # Rounded up, with no overflow.
        has_enough = (ranks >= middle).sum(dtype=jnp.int32) >= k
        return jnp.where(has_enough, middle, low), jnp.where(has_enough, high, middle - 1)

    is_off = (k == 0) | (k >= len(ranks))
    kth, _ = jax.lax.while_loop(lambda b: ~is_off & (b[0] < b[1]), halve, (ranks.min(), ranks.max()))
    room = k - (ranks > kth).sum(dtype=jnp.int32)
    return is_off | (ranks > kth) | ((ranks == kth) & (jnp.cumsum(ranks == kth, dtype=jnp.int32) <= room))


def _draw_from_nucleus(
    weights: jax.Array, ranks: jax.Array, key: jax.Array, top_p: jax.Array, default: jax.Array
) -> jax.Array:
    """Top-p by rejection. With no weight at all, it gives `default`.

    Top-p keeps a token if the mass above it is below the limit. If it is not, all that top-p keeps is
    above that token, so the next round draws from there. `1 - ln(top_p)` rounds do on average.
    """
    weights, ranks = (jnp.pad(array, (0, -len(array) % _CHUNK)) for array in (weights, ranks))
    indices = jnp.arange(len(weights), dtype=jnp.int32)
    limit = top_p * _sum(weights)

    def play_round(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        _, race, _, weights = state
        chunks = weights.reshape(-1, _CHUNK)
        chunk = _race(_sum(chunks), key, race)
        token = chunk * _CHUNK + _race(chunks[chunk], key, race + 1)
        is_above = (ranks > ranks[token]) | ((ranks == ranks[token]) & (indices < token))
        weights = jnp.where(is_above, weights, 0)
        mass = _sum(weights)
        return (top_p < 1) & (mass >= limit) & (mass > 0), race + 2, token, weights

    start: tuple[jax.Array, ...] = limit > 0, jnp.zeros_like(default), default, weights
    return jax.lax.while_loop(lambda state: state[0], play_round, start)[2]


def _race(masses: jax.Array, key: jax.Array, race: jax.Array) -> jax.Array:
    """An index, drawn in proportion to its mass: that of the largest mass over an exponential variate."""
    entrants = jnp.arange(len(masses), dtype=jnp.uint32)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(as_threefry(key), race), entrants)
    high, low = jax.random.key_data(keys).astype(jnp.float32).T
    # An unlikely token wins on a tiny variate, so the uniform has all 64 bits near 0.
    uniform = jnp.minimum((high + (low + 0.5) * 2.0**-32) * 2.0**-32, 1 - 2.0**-24)
    return jax.lax.argmax(masses / -jnp.log1p(-uniform), 0, jnp.int32)


def _sum(values: jax.Array) -> jax.Array:
    """Over the last axis, in a fixed order. That of `jnp.sum` changes with the batch."""
    while values.shape[-1] > 1:
        padded = jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, values.shape[-1] % 2)])
        values = jnp.add(*jnp.split(padded, 2, -1))
    return values[..., 0]
