import numpy as np
import pytest

import infiniops_jax as ops
from support import FLOATS, assert_rounded
from support.references import GATES, gated, wide

each_gate = pytest.mark.parametrize("name", GATES)


def check(run, name, x):
    exact = gated(x, name)
    # float32 holds the exponent of a GELU's tail to within its own size, and the exponential magnifies that.
    with np.errstate(divide="ignore"):
        exponent = -np.log(GATES[name](wide(x[..., : x.shape[-1] // 2])))
    magnified = 1 if name == "silu_and_mul" else np.clip(exponent / 8, 1, 11)
    assert_rounded(run(getattr(ops, name), x), exact, x.dtype, abs(exact) * magnified)


@each_gate
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(2,), (3, 8), (2, 2, 66), (3, 28672), (0, 4)])
def test_matches_reference(run, normal, name, dtype, shape):
    check(run, name, (3 * normal("float32", *shape)).astype(dtype))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("silu_and_mul", [-0.0296715, -0.537883, 0, 1.46212, 5.71544]),
        ("gelu_and_mul", [-1.18391e-8, -0.317311, 0, 1.68269, 5.99190]),
        ("gelu_tanh_and_mul", [-1.68793e-10, -0.317616, 0, 1.68238, 5.99273]),
    ],
)
def test_known_values(run, name, expected):
    x = np.float32([-6, -1, 0, 1, 3] + [2] * 5)
    np.testing.assert_allclose(run(getattr(ops, name), x), expected, rtol=2e-5)


@each_gate
@pytest.mark.smoke
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_tails_keep_their_relative_accuracy(run, name, dtype):
    overflowing = [-60000, -1000, -100, -89, 89, 100, 1000, np.nan]
    gates = np.concatenate([overflowing, np.linspace(-16, 16, 4096)])
    check(run, name, np.concatenate([gates, np.ones_like(gates)]).astype(dtype))


@each_gate
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_largest_gates_and_infinities(run, name, dtype):
    """A gate of -inf gives NaN, as in vLLM and PyTorch."""
    huge = 1.5 * 2.0**127
    gates, ups = [huge, -huge, np.inf, -np.inf, 1], [1, 1, -2, 1, np.inf]
    x = np.array(gates + ups, dtype)
    np.testing.assert_array_equal(wide(run(getattr(ops, name), x)), [huge, 0, -np.inf, np.nan, np.inf])
