import jax.numpy as jnp
import numpy as np
import pytest

from infiniops_jax import reshape_and_cache_flash
from support import FLOATS, assert_same_bits


def stored(cache, tokens, slots):
    return jnp.asarray(cache).reshape(-1, *cache.shape[2:]).at[slots].set(tokens).reshape(cache.shape)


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
