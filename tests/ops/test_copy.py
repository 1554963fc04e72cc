import jax.numpy as jnp
import numpy as np
import pytest

from infiniops_jax import copy
from support import FLOATS, assert_same_bits


@pytest.mark.parametrize("dtype", [*FLOATS, "int32", "int8"])
@pytest.mark.parametrize("shape", [(), (7,), (3, 4096), (0, 2)])
def test_copies_bits(run, normal, dtype, shape):
    src = np.asarray(20 * normal("float32", *shape)).astype(dtype)
    assert_same_bits(run(copy, src, np.ones(shape, dtype)), src)


@pytest.mark.smoke
@pytest.mark.parametrize("shape", [(), (16,), (5, 1), (3, 1, 16)])
def test_broadcasts(run, normal, shape):
    src = normal("bfloat16", *shape)
    assert_same_bits(run(copy, src, normal("bfloat16", 2, 3, 5, 16)), jnp.broadcast_to(src, (2, 3, 5, 16)))
