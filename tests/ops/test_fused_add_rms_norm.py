import numpy as np
import pytest

from infiniops_jax import fused_add_rms_norm
from support import FLOATS, NORM_SHAPES, assert_rounded, assert_same_bits
from support.references import normalized


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", NORM_SHAPES)
def test_normalises_the_rounded_sum(run, normal, dtype, shape):
    x, residual, weight = normal(dtype, *shape), normal(dtype, *shape), normal(dtype, shape[-1])
    out, total = run(fused_add_rms_norm, x, residual, weight, 0.01)
    assert_same_bits(total, x + residual)
    assert_rounded(out, normalized(total, weight, epsilon=0.01), dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(3, 31), pytest.param((2, 264), marks=pytest.mark.smoke), (1, 16392)])
def test_a_float32_weight_is_not_rounded(run, normal, dtype, shape):
    x, residual, weight = normal(dtype, *shape), normal(dtype, *shape), 1 + normal("float32", shape[-1])
    out, total = run(fused_add_rms_norm, x, residual, weight)
    assert_same_bits(total, x + residual)
    assert_rounded(out, normalized(total, weight, epsilon=1e-6), dtype)


@pytest.mark.smoke
def test_one_array_as_both_operands(implementation, normal):
    x = normal("bfloat16", 3, 4096)
    out, total = map(np.asarray, fused_add_rms_norm(x, x, None, implementation=implementation))
    assert_same_bits(total, x + x)
    assert_rounded(out, normalized(total, np.ones(4096), epsilon=1e-6), "bfloat16")


def test_float16_sums_whose_squares_overflow(run):
    x = np.float16([[30000, -25000, 3, 0]])
    out, total = run(fused_add_rms_norm, x, x, None)
    assert_same_bits(total, x + x)
    assert_rounded(out, normalized(total, None, epsilon=1e-6), "float16")
