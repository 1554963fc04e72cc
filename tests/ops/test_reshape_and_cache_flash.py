import numpy as np
import pytest

from infiniops_jax import reshape_and_cache_flash
from support import FLOATS, assert_same_bits
from support.fp8 import FP8
from support.slots import ExpectedCache


def stored(cache, tokens, slots):
    cache = cache.copy()
    cache[np.divmod(slots, cache.shape[1])] = tokens
    return cache


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("page_size", "head_size"), [(1, 3), (5, 10), (16, 128)])
def test_stores_the_first_tokens_and_nothing_else(run, rng, normal, dtype, page_size, head_size):
    tokens, caches = normal(dtype, 2, 9, 3, head_size), normal(dtype, 2, 8, page_size, 3, head_size)
    slots = rng.permutation(8 * page_size)[:7]
    for out, cache, new in zip(
        run(reshape_and_cache_flash, *tokens, *caches, slots), caches, tokens, strict=True
    ):
        assert_same_bits(out, stored(cache, new[:7], slots))


@pytest.mark.smoke
@pytest.mark.parametrize("layer", [1, 3, -1])
def test_slots_and_layers_out_of_range_store_nothing(run, normal, layer):
    tokens, caches = normal("bfloat16", 2, 5, 2, 64), normal("bfloat16", 2, 3, 4, 16, 2, 64)
    slots = np.int32([-1, 64, 62, -7, 2**31 - 1])
    outs = run(reshape_and_cache_flash, *tokens, *caches, slots, layer=np.int32(layer))
    if layer == 1:
        caches[:, 1, 3, 14] = tokens[:, 2]
    assert_same_bits(np.stack(outs), caches)


@pytest.mark.providers("cpu")
def test_the_last_token_for_a_slot_wins(run, normal):
    tokens, caches = normal("float32", 2, 3000, 4, 64), normal("float32", 2, 1, 1, 4, 64)
    outs = run(reshape_and_cache_flash, *tokens, *caches, np.zeros(3000, np.int32))
    assert_same_bits(np.stack(outs)[:, 0, 0], tokens[:, -1])


@pytest.mark.smoke
@pytest.mark.parametrize("source", ["float16", "bfloat16"])
@pytest.mark.parametrize("dtype", FP8)
def test_fp8_stores_every_16_bit_value_right(run, dtype, source):
    tokens = np.arange(2**16, dtype=np.uint16).view(source).reshape(-1, 1, 128).repeat(2, axis=1)
    cache, scales = np.zeros((32, 16, 2, 128), dtype), np.float32([[1, 0.3], [7, 2**-6]])
    outs = run(reshape_and_cache_flash, tokens, tokens, cache, cache, np.arange(512), FP8[dtype], *scales)
    for out, scale in zip(outs, scales, strict=True):
        expected = ExpectedCache(cache, None, scale)
        expected.store(np.arange(512), tokens)
        expected.check(out)


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        ("float8_e4m3fn", [448, -448, 448, 16, 20, 2**-9, 0, np.nan]),
        ("float8_e5m2", [57344, -57344, 512, 16, 20, 2**-9, 2**-10, np.nan]),
    ],
)
def test_fp8_saturates_and_rounds_to_even(run, dtype, stored):
    token = 2 * np.float32([[[np.inf, -1e9, 500, 17, 19, 2**-9, 2**-10, np.nan]]])
    cache = np.zeros((1, 1, 1, 8), dtype)
    out, _ = run(reshape_and_cache_flash, token, token, cache, cache, np.int32([0]), FP8[dtype], 2.0, 2.0)
    np.testing.assert_array_equal(out.astype(np.float32).ravel(), stored)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_cache_may_be_named_and_ignores_the_scales(run, normal, dtype):
    tokens, cache, slots = normal(dtype, 2, 1, 8), normal(dtype, 2, 4, 1, 8), np.int32([6, 1])
    for out in run(reshape_and_cache_flash, tokens, tokens, cache, cache, slots, dtype, 2.0, 2.0):
        assert_same_bits(out, stored(cache, tokens, slots))
