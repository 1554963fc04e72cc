import jax.numpy as jnp
import numpy as np
import pytest

from infiniops_jax import embedding
from support import FLOATS, assert_same_bits


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "width"), [((), 8), ((5,), 1), ((2, 3), 34), ((70,), 4096), ((0,), 8)])
def test_copies_rows(run, rng, normal, dtype, shape, width):
    weight, ids = normal(dtype, 50, width), np.asarray(rng.integers(50, size=shape))
    assert_same_bits(run(embedding, ids, weight, padding_idx=3), jnp.asarray(weight)[ids])


@pytest.mark.smoke
def test_a_traced_id_out_of_range_gives_nan(run, normal):
    weight = normal("bfloat16", 10, 64)
    out = run(embedding, np.int32([9, 10, -1, 2**31 - 1, 0]), weight)
    assert_same_bits(out[[0, 4]], weight[[9, 0]])
    assert np.isnan(out[1:4]).all()


def test_more_tokens_than_a_grid_has_rows(run, rng, normal):
    weight, ids = normal("float16", 7, 8), rng.integers(7, size=70_000)
    assert_same_bits(run(embedding, ids, weight), weight[ids])
