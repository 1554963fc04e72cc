import numpy as np
import pytest

from infiniops_jax import silu_and_mul
from support import FLOATS, assert_rounded
from support.references import gated


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(2,), (3, 8), (2, 2, 66), (3, 28672), (0, 4)])
def test_matches_reference(run, normal, dtype, shape):
    x = (3 * normal("float32", *shape)).astype(dtype)
    assert_rounded(run(silu_and_mul, x), gated(x), dtype)


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", FLOATS)
def test_gates_whose_exponential_overflows(run, dtype):
    x = np.array([[-60000, -1000, -100, -89, 89, 100, 1000, np.nan] + [1] * 8], dtype)
    assert_rounded(run(silu_and_mul, x), gated(x), dtype)
