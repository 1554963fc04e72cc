"""`pick_tokens` in plain `jax.numpy`. `csrc/common/picking.h` gives the same results."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.ops._draw import as_threefry, draw, ranks_of

MAX_TOP = 20
OPTIONS = np.dtype(
    [
        ("seed", "u8"),
        ("position", "i4"),
        ("temperature", "f4"),
        ("top_k", "i4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("mask_row", "i4"),  # Out of range for no mask.
        ("counts_row", "i4"),  # Out of range for no penalties.
        ("repetition_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("first_bias", "i4"),
        ("bias_count", "i4"),
        ("top_count", "i4"),
    ]
)
BIAS = np.dtype(
    [("token", "i4"), ("value", "f4"), ("end", "i4")]
)  # It leaves the positions from `end` alone.
_CHUNK = 128
_FLOAT32 = np.finfo(np.float32)
Fields = dict[str, jax.Array]


def pick(
    logits: jax.Array,
    options: jax.Array,
    given_ids: jax.Array | None,
    masks: jax.Array | None,
    biases: jax.Array | None,
    counts: jax.Array | None,
    processed: bool,
) -> list[jax.Array]:
    """The order is vLLM's: the mask, biases, penalties, temperature, `min_p`, `top_k`, `top_p`."""
    own, vocabulary = _fields(options, OPTIONS), logits.shape[1]
    is_sound = (logits < jnp.inf).all(-1) & (logits > -jnp.inf).any(-1)  # XLA:CPU's `max` may drop a NaN.
    raw = logits = logits if masks is None else _masked(logits, _rows_of(masks, own["mask_row"], -1))
    if biases is not None:
        logits = _biased(logits, _fields(biases, BIAS), own)
    if counts is not None:
        logits = _penalised(logits, _rows_of(counts, own["counts_row"], 0), own)
    has_choice = is_sound & jnp.isfinite(logits.max(-1))
    temperature = jnp.where(own["temperature"] >= _FLOAT32.tiny, own["temperature"].clip(max=2.0**120), 1)
    if given_ids is None:
        floor = logits.max(-1) + temperature * jnp.log(own["min_p"])
        is_drawn = own["temperature"] >= _FLOAT32.tiny
        logits = jnp.where(is_drawn[:, None] & (logits < floor[:, None]), -jnp.inf, logits)
        keys = jax.random.key_data(jax.vmap(jax.random.fold_in)(as_threefry(own["seed"]), own["position"]))
        tokens, _ = jax.vmap(draw)(logits, keys, own["temperature"], own["top_k"], own["top_p"])
    else:
        tokens, is_drawn = given_ids, jnp.zeros_like(is_sound)
        is_sound &= (tokens >= 0) & (tokens < vocabulary)

    shown = logits if processed else raw
    token_ids = jnp.concatenate([tokens[:, None], _best_tokens(shown, min(MAX_TOP, vocabulary))], 1)
    shown = shown - shown.max(-1, keepdims=True)
    if processed:
        shown = shown * (1 / temperature)[:, None]
        top_k, top_p = jnp.where(is_drawn, own["top_k"], 0), jnp.where(is_drawn, own["top_p"], 1)
        filtered = partial(_filtered, tokens=tokens, top_k=top_k, top_p=top_p)
        shown = jax.lax.cond((top_k > 0).any() | (top_p < 1).any(), filtered, lambda same: same, shown)
    log_mass = jnp.log(jnp.exp(shown).sum(-1, keepdims=True))
    logprobs = jnp.take_along_axis(shown, token_ids, 1, mode="clip") - log_mass

    places, spare = jnp.arange(1 + MAX_TOP, dtype=jnp.int32)[None], (0, 1 + MAX_TOP - token_ids.shape[1])
    is_reported = (has_choice & is_sound)[:, None] & (places <= own["top_count"].clip(0, vocabulary)[:, None])
    token_ids = jnp.where(is_reported, jnp.pad(token_ids, [(0, 0), spare]), 0)
    logprobs = jnp.where(is_reported, jnp.pad(logprobs, [(0, 0), spare]), -jnp.inf)
    results = [token_ids, jnp.where(is_sound[:, None] | (places > 0), logprobs, jnp.nan)]
    if counts is None:
        return results
    added = jnp.where(has_choice & (given_ids is None), jnp.int32(2), 0)
    return [
        *results,
        counts.at[own["counts_row"], tokens].add(added, mode="drop", wrap_negative_indices=False),
    ]


def _fields(words: jax.Array, record: np.dtype) -> Fields:
    return {
        name: words[:, start // 4 : start // 4 + 2].view("u4")
        if dtype.itemsize == 8
        else words[:, start // 4].view(dtype)
        for name, (dtype, start, *_) in (record.fields or {}).items()
    }


def _rows_of(table: jax.Array, rows: jax.Array, absent: int) -> jax.Array:
    return table.at[rows].get(mode="fill", fill_value=absent, wrap_negative_indices=False)


def _masked(logits: jax.Array, words: jax.Array) -> jax.Array:
    bits = (words[:, :, None] >> jnp.arange(32, dtype=jnp.int32)[None, None]) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)


def _biased(logits: jax.Array, biases: Fields, own: Fields) -> jax.Array:
    entries, rows = (jnp.arange(len(each), dtype=jnp.int32) for each in (biases["token"], logits))
    firsts = jnp.where(own["bias_count"] > 0, own["first_bias"], len(entries))
    owners = jax.lax.cummax(jnp.zeros_like(entries).at[firsts].set(rows, mode="drop"))
    places = entries - own["first_bias"][owners]
    applies = (places >= 0) & (places < own["bias_count"][owners]) & (own["position"][owners] < biases["end"])
    values = jnp.where(applies, biases["value"], 0)
    return logits.at[owners, biases["token"]].add(values, mode="drop", wrap_negative_indices=False)


def _penalised(logits: jax.Array, counts: jax.Array, own: Fields) -> jax.Array:
    repetition, presence, frequency = (
        own[f"{name}_penalty"][:, None] for name in ("repetition", "presence", "frequency")
    )
    scaled = jnp.where(logits > 0, jnp.minimum(logits / repetition, _FLOAT32.max), logits * repetition)
    in_answer = scaled - frequency * (counts >> 1).astype(jnp.float32) - presence
    return jnp.where(counts > 1, in_answer, jnp.where(counts > 0, scaled, logits))


def _filtered(tempered: jax.Array, tokens: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    """The logits of the tokens that `draw` draws among. Its own rejection sampling never finds that set."""
    ranks = ranks_of(tempered)
    most_tokens = jnp.where(top_k > 0, top_k.astype(jnp.float32), jnp.inf)
    in_top_k = _begins_below(ranks, jnp.ones_like(tempered), most_tokens)
    weights = jnp.where(in_top_k, jnp.exp(tempered), 0)
    in_top_p = _begins_below(ranks, weights, jnp.where(top_p < 1, top_p * weights.sum(-1), jnp.inf))
    # `draw` adds in another order, so at the very edge of top-p it may keep one more token.
    was_drawn = jnp.arange(tempered.shape[1], dtype=jnp.int32)[None] == tokens[:, None]
    return jnp.where(in_top_k & in_top_p | was_drawn, tempered, -jnp.inf)


def _begins_below(ranks: jax.Array, weights: jax.Array, limit: jax.Array) -> jax.Array:
    """Whether the tokens before each one weigh less than `limit`: higher ranks, and earlier ties."""

    def weight_above(rank: jax.Array) -> jax.Array:
        return jnp.where(ranks > rank[:, None], weights, 0).sum(-1)

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low & high) + ((low ^ high) >> 1)  # Rounded down, with no overflow.
        is_kept = weight_above(middle) < limit
        return jnp.where(is_kept, low, middle + 1), jnp.where(is_kept, middle, high)

    _, lowest = jax.lax.fori_loop(0, 32, halve, (ranks.min(-1), ranks.max(-1)))
    tied = jnp.where(ranks == lowest[:, None], weights, 0)
    has_room = jnp.cumsum(tied, -1) - tied < (limit - weight_above(lowest))[:, None]
    return (ranks > lowest[:, None]) | ((ranks == lowest[:, None]) & has_room)


def _best_tokens(logits: jax.Array, count: int) -> jax.Array:
    """Each row's `count` largest, best first. Ties go to the lowest id.

    They lie in the `count` chunks that have the largest maxima, so one pass leaves few candidates.
    """
    rows, vocabulary = logits.shape
    if vocabulary <= count * _CHUNK:
        return jax.lax.top_k(logits, count)[1]
    padded = jnp.pad(logits, [(0, 0), (0, -vocabulary % _CHUNK)], constant_values=-jnp.inf)
    chunks = padded.reshape(rows, -1, _CHUNK)
    best_chunks = jnp.sort(jax.lax.top_k(chunks.max(-1), count)[1])
    candidates = jnp.take_along_axis(chunks, best_chunks[:, :, None], 1, mode="clip").reshape(rows, -1)
    places = jax.lax.top_k(candidates, count)[1]
    return jnp.take_along_axis(best_chunks, places // _CHUNK, 1, mode="clip") * _CHUNK + places % _CHUNK
