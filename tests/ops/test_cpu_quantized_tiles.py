"""The edges of the CPU kernels for quantised weights, for vectors of 4, 8 and 16 lanes."""

from functools import partial

import jax
import numpy as np
import pytest

from infiniops_jax import QuantizedWeight, gemm
from support.quantized import E4M3, Parts, assert_product, dequantize, product, random_parts

pytestmark = pytest.mark.providers("cpu")

smoke = pytest.mark.smoke

WEIGHTS = {
    "int4": {"format": "int4", "group_size": 128, "dtype": "bfloat16"},
    "zeros": {"format": "int4", "group_size": 32, "zeros": True, "dtype": "float16"},
    "zeros by row": {"format": "int4", "zeros": True},
    "fp8": {"format": "fp8", "dtype": "bfloat16"},
    "fp8 groups": {"format": "fp8", "group_size": 64},
}


def linear(a, weight, c=None, **options):
    return gemm(a, weight, c, trans_b=True, preferred_element_type="float32", **options)


@pytest.mark.parametrize(
    ("weights", "dtype", "rows", "width", "k"),
    [
        # Each tile of the streamed kernel. The last strip has one octet, and the last group is partial.
        pytest.param("int4", "bfloat16", 1, 24, 416, marks=smoke),
        pytest.param("zeros", "float16", 2, 24, 96, marks=smoke),
        pytest.param("fp8 groups", "float32", 3, 24, 160, marks=smoke),
        ("zeros by row", "bfloat16", 4, 24, 160),
        pytest.param("fp8", "bfloat16", 2, 4200, 32, marks=smoke),  # Several stretches of columns.
        ("zeros", "float32", 1, 8, 12_000),  # Its scratch is on the heap.
        # Each tile of the blocked kernel, with two whole panels along K and a short one. With AVX-512, up to
        # eight rows are still streamed, the last of them in two tiles.
        pytest.param("int4", "float16", 5, 24, 800, marks=smoke),
        pytest.param("zeros", "bfloat16", 7, 24, 800, marks=smoke),
        pytest.param("fp8 groups", "bfloat16", 11, 24, 800, marks=smoke),
        ("zeros by row", "float32", 6, 24, 800),
        ("fp8", "bfloat16", 8, 1048, 96),
        ("zeros", "float16", 9, 24, 800),
        ("zeros by row", "float32", 12, 24, 800),
        pytest.param("int4", "bfloat16", 9, 1608, 64, marks=smoke),  # Several stretches of columns.
        pytest.param("fp8", "float16", 277, 56, 416, marks=smoke),  # Blocks of unequal size.
    ],
)
def test_gemm(run, implementation, rng, normal, weights, dtype, rows, width, k):
    a, c = normal(dtype, rows, k), normal(dtype, rows, width)
    parts = random_parts(rng, shape=(width, k), **WEIGHTS[weights])
    out = run(linear, a, QuantizedWeight.from_parts(*parts), c)
    assert_product(out, a, dequantize(*parts), c, implementation=implementation, dtype="float32")


@smoke
@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_every_value_is_decoded_exactly_at_every_place(implementation, format, rows):
    codes = (np.arange(256)[:, None] + np.arange(32)).astype(np.uint8)
    # The subnormals are among them, and the two NaNs are not.
    values = codes % 16 if format == "int4" else np.where(codes % 128 == 127, 0, codes).view(E4M3)
    parts = Parts(values, np.full((256, 1), 3, np.float32))
    weight = QuantizedWeight.from_parts(*parts)
    multiply = jax.jit(partial(linear, implementation=implementation))
    out = [multiply(a, weight) for a in np.eye(32, dtype=np.float32).reshape(-1, rows, 32)]
    np.testing.assert_array_equal(np.concatenate(out), dequantize(*parts).T)


@pytest.mark.parametrize("rows", [3, 19])
def test_what_is_not_finite_stays_in_its_row_and_column(run, rng, normal, rows):
    a, parts = normal("bfloat16", rows, 96), random_parts(rng, shape=(24, 96), **WEIGHTS["zeros"])
    a[1, 0], a[2, 95], parts.scales[20, 1] = np.nan, np.inf, np.nan
    out = run(linear, a, QuantizedWeight.from_parts(*parts))
    with np.errstate(invalid="ignore"):
        exact, _ = product(a, dequantize(*parts))
    np.testing.assert_array_equal(*(np.where(np.isfinite(x), 0, x) for x in (out, exact)))


@smoke
@pytest.mark.parametrize("weights", ["int4", "zeros"])
def test_one_row_is_exact_whether_or_not_its_groups_fit_fixed_point(
    run, implementation, rng, normal, weights
):
    """Each 128 values are another case. A huge one meets only zero weights, so that the rest must count."""
    a, parts = normal("bfloat16", 7, 128), random_parts(rng, shape=(24, 896), **WEIGHTS[weights])
    a[1], a[2], a[3, 5] = 0, -255, 2.0**30
    a[4], a[5] = a[4] * 2.0**-90, a[5] * 2.0**80
    parts.values[:, 256:384] = 15 * (np.arange(24)[:, None] % 2)  # The largest sums.
    parts.values[:, 389] = 8 if parts.zeros is None else parts.zeros[:, 389 // 32]
    a[6, 0] = np.inf
    weight = QuantizedWeight.from_parts(*parts)
    for case in range(7):
        row = np.where(np.arange(7)[:, None] == case, a, 0).astype(a.dtype).reshape(1, -1)
        out = run(linear, row, weight)
        if case == 6:
            assert not np.isfinite(out).any()
        else:
            assert_product(out, row, dequantize(*parts), implementation=implementation, dtype="float32")
