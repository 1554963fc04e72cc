"""What the sampler does to `[rows, vocabulary]` float32 logits, in `jax.numpy`. Nothing here sorts a row."""

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.engine.operators import Operators

_CHUNK = 128
_INT32 = np.iinfo(np.int32)


def masked(logits: jax.Array, words: jax.Array) -> jax.Array:
    """Bit `t % 32` of a row's word `t // 32` allows token `t`."""
    bits = (words[:, :, None] >> jnp.arange(32, dtype=jnp.int32)[None, None]) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)


def penalised(
    logits: jax.Array, counts: jax.Array, repetition: jax.Array, presence: jax.Array, frequency: jax.Array
) -> jax.Array:
    """`counts` has 2 for each time that a token is in the answer, and 1 more if it is in the prompt."""
    repetition, in_answer = repetition[:, None], (counts >> 1).astype(jnp.float32)
    scaled = jnp.where(logits > 0, logits / repetition, logits * repetition)
    logits = jnp.where(counts > 0, scaled, logits)
    return logits - frequency[:, None] * in_answer - presence[:, None] * jnp.minimum(in_answer, 1)


def above_min_p(logits: jax.Array, temperature: jax.Array, min_p: jax.Array) -> jax.Array:
    # A `min_p` of 0 gives a floor of -inf, or of NaN at a temperature of 0. Nothing is below either.
    floor = logits.max(-1) + temperature * jnp.log(min_p)
    return jnp.where(logits < floor[:, None], -jnp.inf, logits)


def tempered(logits: jax.Array, temperature: jax.Array) -> jax.Array:
    """Greedy rows keep their scale."""
    scale = 1 / jnp.where(temperature < np.finfo(np.float32).tiny, 1, jnp.minimum(temperature, 2.0**120))
    return (logits - logits.max(-1, keepdims=True)) * scale[:, None]


def kept_by_filters(tempered_logits: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """Which tokens `sample` draws among. Its own rejection sampling never finds that set."""
    bits = jax.lax.bitcast_convert_type(tempered_logits, jnp.int32)
    ranks = jnp.where(bits < 0, -(bits & _INT32.max), bits)
    most_tokens = jnp.where(top_k > 0, top_k.astype(jnp.float32), jnp.inf)
    in_top_k = _begins_below(ranks, jnp.ones_like(tempered_logits), most_tokens)
    weights = jnp.where(in_top_k, jnp.exp(tempered_logits), 0)
    return in_top_k & _begins_below(ranks, weights, jnp.where(top_p < 1, top_p * weights.sum(-1), jnp.inf))


def _begins_below(ranks: jax.Array, weights: jax.Array, limit: jax.Array) -> jax.Array:
    """Whether the tokens before each one weigh less than `limit`: higher ranks, and earlier ties."""

    def weight_above(rank: jax.Array) -> jax.Array:
        return jnp.where(ranks > rank[:, None], weights, 0).sum(-1)

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low & high) + ((low ^ high) >> 1)  # Rounded down, with no overflow.
        is_kept = weight_above(middle) < limit
        return jnp.where(is_kept, low, middle + 1), jnp.where(is_kept, middle, high)

    # A fixed number of rounds, so that a GPU need not ask the host whether to go on.
    _, lowest = jax.lax.fori_loop(0, 32, halve, (ranks.min(-1), ranks.max(-1)))
    tied = jnp.where(ranks == lowest[:, None], weights, 0)
    has_room = jnp.cumsum(tied, -1) - tied < (limit - weight_above(lowest))[:, None]
    return (ranks > lowest[:, None]) | ((ranks == lowest[:, None]) & has_room)


def best_tokens(ops: Operators, logits: jax.Array, count: int) -> jax.Array:
    """Each row's `count` largest, best first. Ties go to the lowest id.

    They lie in the `count` chunks that have the largest maxima, so one pass leaves few candidates.
    """
    rows, vocabulary = logits.shape
    if count == 1:
        return ops.argmax(logits, -1).astype(jnp.int32)[:, None]
    if vocabulary <= count * _CHUNK:
        return jax.lax.top_k(logits, count)[1]
    padded = jnp.pad(logits, [(0, 0), (0, -vocabulary % _CHUNK)], constant_values=-jnp.inf)
    chunks = padded.reshape(rows, -1, _CHUNK)
    best_chunks = jnp.sort(jax.lax.top_k(chunks.max(-1), count)[1])
    candidates = jnp.take_along_axis(chunks, best_chunks[:, :, None], 1, mode="clip").reshape(rows, -1)
    places = jax.lax.top_k(candidates, count)[1]
    return jnp.take_along_axis(best_chunks, places // _CHUNK, 1, mode="clip") * _CHUNK + places % _CHUNK


def logprobs_of(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """For `[rows, any]` tokens. One that comes twice in a row gets the same bits both times."""
    largest = logits.max(-1, keepdims=True)
    log_mass = jnp.log(jnp.exp(logits - largest).sum(-1, keepdims=True))
    return jnp.take_along_axis(logits, tokens, 1, mode="clip") - largest - log_mass


def with_best(ops: Operators, logits: jax.Array, tokens: jax.Array, count: int) -> jax.Array:
    """`[rows, 2, 1 + count]`: each row's token and its best ones, then the bits of the log-probabilities."""
    tokens = tokens[:, None]
    if count:
        tokens = jnp.concatenate([tokens, best_tokens(ops, logits, count)], 1)
    return jnp.stack([tokens, logprobs_of(logits, tokens).view(jnp.int32)], 1)
