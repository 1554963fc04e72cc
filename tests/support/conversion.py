"""What `copy` must make of each dtype: JAX's `astype`, spelt out in NumPy."""

import jax.numpy as jnp
import numpy as np

from support import FLOATS, assert_same_bits
from support.fp8 import FP8

COPY_DTYPES = [
    *FLOATS,
    *FP8,
    "float64",
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]


def _is_float(dtype):
    return jnp.issubdtype(dtype, jnp.floating)


def awkward_values(rng, dtype, shape):
    """Small and large values and the limits, all with at most float32's 24 significant bits.

    With more, rounding once and rounding through float32 could differ, and `astype` allows either.
    """
    values = (rng.standard_normal(shape) * 2 ** rng.uniform(-12, rng.choice([8, 18, 70]), shape)).astype("f")
    specials = rng.choice(np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -1.5, 255.5, 2**31]), shape)
    return _converted(np.where(rng.random(shape) < 0.1, specials, values), dtype)


def _converted(values, dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        if not _is_float(values.dtype):
            return (values.astype(np.float64) if _is_float(dtype) else values).astype(dtype)
        values = values.astype(np.float64)
        if not jnp.issubdtype(dtype, jnp.integer):
            return values.astype(dtype)
        # Towards zero, saturated, and NaN is 0.
        least, most = (np.array(limit, dtype) for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max))
        inside = np.where((values > least) & (values < most), values, 0).astype(dtype)
        return np.where(values <= least, least, np.where(values >= most, most, inside))


def assert_converted(actual, source, dtype):
    expected = _converted(source, dtype)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(actual != actual, expected != expected)
        assert_same_bits(actual[expected == expected], expected[expected == expected])
