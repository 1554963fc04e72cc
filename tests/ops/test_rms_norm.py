import numpy as np
import pytest

from infiniops_jax import rms_norm
from support import FLOATS, NORM_SHAPES, assert_rounded
from support.references import normalized


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", NORM_SHAPES)
def test_matches_reference(run, normal, dtype, shape):
    x, weight = normal(dtype, *shape), normal(dtype, shape[-1])
    assert_rounded(run(rms_norm, x, weight, 0.01), normalized(x, weight, epsilon=0.01), dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", NORM_SHAPES)
def test_a_float32_weight_is_not_rounded(run, normal, dtype, shape):
    x, weight = normal(dtype, *shape), 1 + normal("float32", shape[-1])
    assert_rounded(run(rms_norm, x, weight), normalized(x, weight, epsilon=1e-6), dtype)


@pytest.mark.smoke
def test_without_a_weight(run, normal):
    x = normal("bfloat16", 9, 128)
    assert_rounded(run(rms_norm, x, None), normalized(x, np.ones(128), epsilon=1e-6), "bfloat16")


def test_extreme_float16_rows(run):
    x = np.float16([[60000, -50000, 3, 0], [0, 0, 0, 0], [6e-8, 1e-6, -3e-5, 0]])
    assert_rounded(run(rms_norm, x, None), normalized(x, np.ones(4), epsilon=1e-6), "float16")
