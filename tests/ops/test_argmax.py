import jax
import numpy as np
import pytest

from infiniops_jax import argmax
from support import FLOATS
from support.references import first_largest


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1,), (5, 3), (4, 1001), (3, 50257), (2000, 9), (0, 4)])
def test_last_axis(run, normal, dtype, shape):
    x = normal(dtype, *shape)
    out = run(argmax, x, -1)
    assert out.dtype == np.int32
    np.testing.assert_array_equal(out, first_largest(x, dim=-1))


@pytest.mark.parametrize("dim", [None, 0, -2])
@pytest.mark.parametrize("keepdim", [False, True])
def test_other_axes(run, normal, dim, keepdim):
    x = normal("float32", 3, 4, 5)
    expected = first_largest(x, dim=dim, keepdim=keepdim)
    np.testing.assert_array_equal(run(argmax, x, dim, keepdim), expected, strict=True)


@pytest.mark.smoke
@pytest.mark.parametrize("length", [11, 40003])
def test_ties_nans_and_edges(run, length):
    x, last = np.full((7, length), -np.inf, "bfloat16"), length - 1
    x[1, [5, last]] = 2
    x[2, [1, 7, last]] = np.inf, -np.nan, np.nan
    x[3, [3, 9]] = -0.0, 0.0
    x[4, last] = -1
    x[5, [0, 1]] = 1
    x[6, [2, 4]] = -3, -2
    assert run(argmax, x, -1).tolist() == [0, 5, 7, 3, last, 0, 4]


def test_gives_int64_with_x64_on(run):
    with jax.enable_x64():
        np.testing.assert_array_equal(
            run(argmax, np.float32([[1, 3, 2], [4, 0, 0]]), 1), np.int64([1, 0]), strict=True
        )
