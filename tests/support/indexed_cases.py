"""Drawn calls of the operators, other than attention, that take indices.

Each has a strategy, a function that builds its arguments, and a check that holds for any indices.
"""

import numpy as np
from hypothesis import strategies as st

from support import assert_rounded, assert_same_bits
from support.attention_cases import fp8_scale
from support.draws import (
    DTYPES,
    LAYERS,
    LEADING_AXES,
    PAGE_SIZES,
    SCALES,
    SEEDS,
    WIDTHS,
    near,
    normal,
    one_of,
)
from support.fp8 import FP8
from support.references import product, renormalized, rotated
from support.slots import ExpectedCache

EMBEDDINGS = st.fixed_dictionaries(
    {
        "dtype": DTYPES,
        "shape": LEADING_AXES,
        "vocabulary": st.integers(1, 40),
        "width": WIDTHS,
        "norm_type": one_of(None, 2.0, None, 1.0, np.inf, 3.0, 0.5, 2.0, 0.0, -1.0, -np.inf),
        "seed": SEEDS,
    }
)


def embedding_arguments(dtype, shape, vocabulary, width, norm_type, seed):
    rng = np.random.default_rng(seed)
    weight = (normal(rng, "float32", vocabulary, width) * rng.uniform(0.2, 5, (vocabulary, 1))).astype(dtype)
    arguments = {
        "input": np.asarray(rng.integers(vocabulary, size=shape), np.int32),
        "weight": weight,
        "padding_idx": int(rng.integers(-vocabulary, vocabulary)),
    }
    if norm_type is not None:
        _, norms = renormalized(weight, np.arange(vocabulary), np.inf, norm_type)
        arguments |= {"max_norm": float(np.float32(0.9 * np.median(norms))), "norm_type": norm_type}
    return arguments


def check_embedding(results, input, weight, padding_idx=None, max_norm=None, norm_type=2.0):
    out, table = (results, weight) if max_norm is None else results
    if max_norm is not None:
        exact, norms = renormalized(weight, input, max_norm, norm_type)
        assert_rounded(table, exact, weight.dtype)
        untouched = norms <= 0.999 * max_norm
        assert_same_bits(table[untouched], weight[untouched])
    known = (input >= 0) & (input < len(weight))
    assert out.shape == (*input.shape, weight.shape[1])
    assert_same_bits(out[known], table[input[known]])
    assert np.isnan(out[~known].astype(np.float32)).all()


@st.composite
def rotaries(draw):
    head_size = draw(one_of(64, 128, 256) | st.integers(2, 100))
    pairs = draw(st.just(head_size // 2) | st.integers(1, head_size // 2))
    return {
        "dtype": draw(DTYPES),
        "table_dtype": draw(DTYPES),
        "tokens": draw(one_of((1,), (5,), (2, 3), (70,), (3, 1), (0,))),
        "heads": draw(st.tuples(one_of(1, 2, 7), one_of(1, 3, None))),
        "flat": draw(st.booleans()),
        "pairs": pairs,
        "seed": draw(SEEDS),
        "head_size": head_size,
        "is_neox": draw(st.booleans()),
        "rope_dim_offset": draw(st.just(head_size - 2 * pairs) | st.integers(0, head_size - 2 * pairs)),
        "inverse": draw(st.booleans()),
    }


def rotary_arguments(dtype, table_dtype, tokens, heads, flat, pairs, seed, **options):
    rng, (group, kv_heads), size = np.random.default_rng(seed), heads, options["head_size"]

    def array(count):
        return normal(rng, dtype, *tokens, *([count * size] if flat else [count, size]))

    return options | {
        "positions": rng.integers(19, size=tokens, dtype=np.int32),
        "query": array(group * (kv_heads or 1)),
        "key": array(kv_heads) if kv_heads else None,
        "cos_sin_cache": normal(rng, table_dtype, 19, 2 * pairs),
    }


def check_rotary(results, positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset, inverse):
    known = (positions >= 0) & (positions < len(cos_sin_cache))
    angles = cos_sin_cache[np.where(known, positions, 0)]
    assert (results[1] is None) == (key is None)
    for out, given in zip(results, [query] if key is None else [query, key], strict=False):
        count = np.prod(given.shape[positions.ndim :]) // head_size
        heads = given.reshape(*positions.shape, count, head_size)
        exact, terms = rotated(heads, angles, is_neox, rope_dim_offset, inverse)
        exact[~known] = np.nan
        assert_rounded(out, exact.reshape(given.shape), given.dtype, terms.reshape(given.shape))


CACHE_WRITES = st.fixed_dictionaries(
    {
        "dtype": DTYPES,
        "fp8": one_of(None, *FP8),
        "scales": SCALES,
        "tokens": one_of(1, 2, 9, 70, 0),
        "unmapped": one_of(0, 0, 3),
        "page_size": PAGE_SIZES,
        "kv_heads": one_of(1, 2, 3, 8),
        "head_size": one_of(64, 128, 256) | st.integers(1, 72),
        "layer": LAYERS,
        "seed": SEEDS,
    }
)


def cache_write_arguments(dtype, fp8, scales, tokens, unmapped, page_size, kv_heads, head_size, layer, seed):
    rng, pages = np.random.default_rng(seed), tokens // page_size + 2

    def new_tokens():
        """From below fp8's least subnormal to past its largest value, with a few that are no number."""
        shape = (tokens + unmapped, kv_heads, head_size)
        values = normal(rng, "float32", *shape) * 2 ** rng.uniform(-20, 18, shape)
        special = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], shape)
        with np.errstate(over="ignore"):
            return np.where(rng.random(shape) < 0.03, special, values).astype(np.float32).astype(dtype)

    shape = (*([] if layer is None else [3]), pages, page_size, kv_heads, head_size)
    slots = rng.permutation(pages * page_size)[:tokens].astype(np.int32)
    return {
        "key": new_tokens(),
        "value": new_tokens(),
        "key_cache": normal(rng, fp8 or dtype, *shape),
        "value_cache": normal(rng, fp8 or dtype, *shape),
        "slot_mapping": np.where(rng.random(tokens) < 0.1, -1, slots),
        "kv_cache_dtype": "fp8" if fp8 == "float8_e4m3fn" and seed % 2 else FP8.get(fp8, "auto"),
        "k_scale": fp8_scale(rng, scales, kv_heads),
        "v_scale": fp8_scale(rng, scales, kv_heads),
        "layer": None if layer is None else np.int32(layer),
    }


def check_cache_write(
    results, key, value, key_cache, value_cache, slot_mapping, layer, k_scale, v_scale, **_
):
    sides = (key, key_cache, k_scale), (value, value_cache, v_scale)
    for actual, (tokens, cache, scale) in zip(results, sides, strict=True):
        expected = ExpectedCache(cache, layer, scale)
        expected.store(slot_mapping, tokens[: len(slot_mapping)])
        expected.check(actual)


GEMMS = st.fixed_dictionaries(
    {
        "dtype": DTYPES,
        "batch": one_of((), (), (), (1,), (3,), (2, 2)),
        "batched_b": st.booleans(),
        "rows": one_of(1, 2, 3, None, 40, 70, 0) | near(4, 8, 16),
        "columns": st.integers(0, 70) | near(128, 1024),
        "depth": st.integers(0, 40).map(lambda packets: 8 * packets) | st.integers(1, 70) | near(1024),
        # For each axis from the last, whether `c` has its full size.
        "c_axes": st.none() | st.lists(st.booleans(), max_size=4),
        "unrounded": one_of(False, False, True),
        "layer": LAYERS,
        "seed": SEEDS,
        "alpha": one_of(1.0, 0.5, 1.0, -1.75, 0.0),
        "beta": one_of(1.0, 0.0, -2.5),
        "trans_a": one_of(False, False, True),
        "trans_b": one_of(True, True, False),
    }
)


def gemm_arguments(dtype, batch, batched_b, rows, columns, depth, c_axes, unrounded, layer, seed, **options):
    rng = np.random.default_rng(seed)
    is_vector = rows is None and not batch and not options["trans_a"]
    leading = () if is_vector else (*batch, 1 if rows is None else rows)
    a = normal(rng, dtype, *leading, depth)
    b = normal(rng, dtype, *([] if layer is None else [3]), *(batch if batched_b else ()), depth, columns)
    c = None
    if c_axes is not None:
        sizes = zip(reversed((*leading, columns)), c_axes, strict=False)
        c = normal(rng, dtype, *reversed([size if is_full else 1 for size, is_full in sizes]))
        if options["beta"] == 0:
            c[...] = np.nan
    return options | {
        "a": a.swapaxes(-1, -2) if options["trans_a"] else a,
        "b": b.swapaxes(-1, -2) if options["trans_b"] else b,
        "c": c,
        "preferred_element_type": "float32" if unrounded else None,
        "layer": None if layer is None else np.int32(layer),
    }


def check_gemm(out, a, b, c, alpha, beta, trans_a, trans_b, preferred_element_type, layer):
    has_layer = layer is None or 0 <= layer < len(b)
    b = b if layer is None else b[layer if has_layer else 0]
    a, b = (x.swapaxes(-1, -2) if flag else x for x, flag in ((a, trans_a), (b, trans_b)))
    exact, terms = product(a, b, c, alpha, beta)
    assert_rounded(out, exact if has_layer else exact * np.nan, preferred_element_type or a.dtype, terms)
