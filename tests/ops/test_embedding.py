import numpy as np
import pytest

from infiniops_jax import embedding
from support import FLOATS, assert_same_bits
from support.indexed_cases import check_embedding


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("shape", "width"), [((), 8), ((5,), 1), ((2, 3), 34), ((70,), 4096), ((0,), 8)])
def test_copies_rows(run, rng, normal, dtype, shape, width):
    weight, ids = normal(dtype, 50, width), np.asarray(rng.integers(50, size=shape))
    assert_same_bits(run(embedding, ids, weight, padding_idx=3), weight[ids])


@pytest.mark.smoke
def test_a_traced_id_out_of_range_gives_nan(run, normal):
    weight = normal("bfloat16", 10, 64)
    out = run(embedding, np.int32([9, 10, -1, 2**31 - 1, 0]), weight)
    assert_same_bits(out[[0, 4]], weight[[9, 0]])
    assert np.isnan(out[1:4]).all()


@pytest.mark.smoke
@pytest.mark.parametrize("norm_type", [2.0, np.inf])
def test_max_norm_scales_each_named_row_once(run, normal, norm_type):
    weight, ids = normal("bfloat16", 6, 300), np.int32([4, 1, 4, 6, 2, -1] * 50)
    weight[2] /= 1000
    options = {"max_norm": 0.5, "norm_type": norm_type}
    check_embedding(run(embedding, ids, weight, **options), ids, weight, **options)
