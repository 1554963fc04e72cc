"""References and comparisons. Nothing in this package imports `infiniops_jax`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

FLOATS = ["float32", "float16", "bfloat16"]

# The edges of a vector, a warp and a block; real models; nothing.
NORM_SHAPES = [(1,), (3, 31), (11, 3, 128), (2, 264), (2, 4096), (2, 4099), (1, 16392), (0, 8)]

# The error allowed on top of the final rounding, relative to the size of a sum's terms: about
# sixteen units in float32's last place, for the order of a sum and for approximate exp and rsqrt.
FLOAT32_NOISE = 2e-6


def in_float64(function):
    """Runs a jax.numpy reference on the CPU, with its float arrays widened. Options go by name."""

    @functools.wraps(function)
    def call(*arrays, **options):
        widened = jax.tree.map(lambda x: x if x.dtype.kind in "biu" else np.asarray(x, np.float64), arrays)
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            return jax.device_get(jax.jit(functools.partial(function, **options))(*widened))

    return call


def assert_rounded(actual, exact, dtype, terms=None, noise=FLOAT32_NOISE):
    """`actual` is `exact` rounded once to `dtype`. `terms` bounds what was summed, if more than it."""
    assert (actual.dtype, actual.shape) == (jnp.dtype(dtype), exact.shape)
    info, actual = jnp.finfo(dtype), actual.astype(np.float64)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(exact))
    # Half a unit in the last place, at the widest. Below float32's normal range, kernels may flush.
    rounding = float(info.eps) / 2 * np.maximum(abs(exact), float(info.tiny)) + 1e-35
    excess = abs(actual - exact) / (rounding + noise * (abs(exact) if terms is None else terms))
    worst = np.max(excess, initial=0, where=~np.isnan(exact))
    assert worst <= 1, f"{worst:.3g} times the tolerance, first at {np.argwhere(excess > 1)[0]}"


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(*(np.asarray(x).view(f"u{x.dtype.itemsize}") for x in (actual, expected)))


def assert_close_to_plain(fused, plain, implementation):
    """A tree of results with `fuse`, against one without.

    On CPU the kernels are the same, and so are the bits. On a GPU, a fold adds up a norm's squares in
    another order, and attention may split elsewhere. Each can flip a rounding, which later operators pass
    on. So an array may be off by two units in the last place of its largest value.
    """
    for actual, expected in zip(*map(jax.tree.leaves, jax.device_get((fused, plain))), strict=True):
        if implementation == "cpu":
            assert_same_bits(actual, expected)
            continue
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        wide = expected.astype(np.float64)
        tolerance = 2 * float(jnp.finfo(expected.dtype).eps) * np.nanmax(abs(wide), initial=0)
        np.testing.assert_allclose(actual.astype(np.float64), wide, rtol=0, atol=tolerance)
