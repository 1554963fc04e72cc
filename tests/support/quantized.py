"""Quantised weights in NumPy: random parts, their float64 weight, and the bound on a product with it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from support import FLOAT32_NOISE, assert_rounded

E4M3 = jnp.float8_e4m3fn

# Hopper's fp8 tensor cores keep about 14 bits of a sum, and truncate the rest.
_FP8_SUM_NOISE = 2.0**-12
_MOST_UNROUNDED_ROWS = 32


class Parts(NamedTuple):
    """The arguments of `QuantizedWeight.from_parts`."""

    values: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None = None


def random_parts(rng, format, shape, *, group_size=None, block_rows=1, zeros=False, dtype="float32"):
    """For an `[..., out, in]` weight of about unit size. A block size of `None` is the whole axis."""
    *outer, rows, columns = shape
    blocks = (
        *outer,
        -(-rows // block_rows) if block_rows else 1,
        -(-columns // group_size) if group_size else 1,
    )
    scales = rng.uniform(0.5, 2, blocks) * rng.choice([-1, 1], blocks)
    if format == "fp8":
        values = (64 * rng.standard_normal(shape, np.float32)).clip(-448, 448).astype(E4M3)
        return Parts(values, (scales / 64).astype(dtype))
    points = rng.integers(16, size=blocks, dtype=np.uint8) if zeros else None
    return Parts(rng.integers(16, size=shape, dtype=np.uint8), (scales / 4).astype(dtype), points)


def dequantize(values, scales, zeros=None):
    """`(values - zeros) * scales` in float64."""
    rows, columns = values.shape[-2:]
    index = (
        ...,
        _blocks_of(rows, scales.shape[-2], (1, 128))[:, None],
        _blocks_of(columns, scales.shape[-1], (32, 64, 128)),
    )
    default = 8 if values.dtype == np.uint8 else 0
    points = default if zeros is None else np.asarray(zeros)[index]
    return (np.asarray(values, np.float64) - points) * np.asarray(scales, np.float64)[index]


def _blocks_of(length, count, sizes):
    """The block that each place along an axis is in."""
    if count == 1 or length == 0:
        return np.zeros(length, int)
    (size,) = (size for size in sizes if -(-length // size) == count)
    return np.arange(length) // size


def round_rows_to_fp8(a):
    """In float64, each row as e4m3 holds it under the scale that takes its largest magnitude to 448."""
    a = np.asarray(a, np.float32)
    scale = abs(a).max(-1, keepdims=True) / np.float32(448)
    units = (a / np.where(scale == 0, 1, scale)).clip(-448, 448)
    return units.astype(E4M3).astype(np.float64) * scale


def product(a, weight, c=None, alpha=1.0, beta=1.0):
    """`alpha * a @ weight.mT + beta * c` in float64, and the sum of its terms' magnitudes."""
    a, weight = np.asarray(a, np.float64), weight.swapaxes(-1, -2)
    bias = 0 if c is None or not beta else beta * np.asarray(c, np.float64)
    return alpha * (a @ weight) + bias, abs(alpha) * (abs(a) @ abs(weight)) + abs(bias)


def assert_product(
    actual, a, weight, c=None, alpha=1.0, beta=1.0, *, implementation, dtype=None, activations=None
):
    """`actual` is `gemm`'s result for the float64 `[..., out, in]` weight, as exact as the provider must be.

    `cpu` and `xla` sum the exact weights in float32. `cuda` may round each scale and each weight to the
    dtype of `a`, by half a unit each. With `activations` and many rows it may round `a` to fp8 instead.
    """
    actual, dtype, noise = np.asarray(actual), dtype or a.dtype, FLOAT32_NOISE
    if implementation == "cuda":
        noise += float(jnp.finfo(a.dtype).eps)
    exact, terms = product(a, weight, c, alpha, beta)
    try:
        assert_rounded(actual, exact, dtype, terms, noise)
    except AssertionError:
        if not (implementation == "cuda" and activations and a[..., 0].size > _MOST_UNROUNDED_ROWS):
            raise
        exact, terms = product(round_rows_to_fp8(a), weight, c, alpha, beta)
        assert_rounded(actual, exact, dtype, terms, noise + _FP8_SUM_NOISE)
