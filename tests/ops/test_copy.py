import numpy as np
import pytest

from infiniops_jax import copy
from support import FLOATS, assert_same_bits
from support.conversion import assert_converted, awkward_values


@pytest.mark.parametrize("dtype", [*FLOATS, "int32", "int8"])
@pytest.mark.parametrize("shape", [(), (7,), (3, 4096), (0, 2)])
def test_copies_bits(run, normal, dtype, shape):
    src = np.asarray(20 * normal("float32", *shape)).astype(dtype)
    assert_same_bits(run(copy, src, np.ones(shape, dtype)), src)


@pytest.mark.smoke
@pytest.mark.parametrize("shape", [(), (16,), (5, 1), (3, 1, 16)])
def test_broadcasts(run, normal, shape):
    src = normal("bfloat16", *shape)
    assert_same_bits(run(copy, src, normal("bfloat16", 2, 3, 5, 16)), np.broadcast_to(src, (2, 3, 5, 16)))


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("source", "target"),
    [("float32", "bfloat16"), ("float16", "float8_e4m3fn"), ("bfloat16", "int8"), ("int32", "float16")],
)
def test_converts_as_astype_does(run, rng, source, target):
    src = awkward_values(rng, source, (5, 1, 67))
    assert_converted(run(copy, src, np.ones((5, 3, 67), target)), np.broadcast_to(src, (5, 3, 67)), target)
