"""gemm on stacked weights, which on a GPU has a kernel of its own."""

import numpy as np
import pytest

from infiniops_jax import gemm
from support import assert_rounded
from support.references import product


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rows", "width", "depth"),
    [
        # The edges of a tile's rows, columns and depth, and more stages than the ring has.
        ("bfloat16", 1, 8, 8),
        pytest.param("bfloat16", 15, 72, 1160, marks=pytest.mark.smoke),
        ("float16", 17, 32, 128),
        ("bfloat16", 32, 40, 904),
        pytest.param("float16", 65, 104, 648, marks=pytest.mark.smoke),
        ("bfloat16", 256, 24, 136),
        ("float16", 20, 16, 0),
    ],
)
def test_a_decode_batch(run, normal, dtype, rows, width, depth, trans_b):
    a, b, c = normal(dtype, rows, depth), normal(dtype, depth, width), normal(dtype, rows, 1)
    stacked = np.stack([np.full_like(b, np.nan), b, np.full_like(b, np.nan)])
    stacked = stacked.swapaxes(1, 2) if trans_b else stacked
    out = run(gemm, a, stacked, c, 0.5, 2.0, trans_b=trans_b, layer=np.int32(1))
    exact, terms = product(a, b, c, alpha=0.5, beta=2.0)
    assert_rounded(out, exact, dtype, terms)


def test_leading_axes_an_odd_width_and_a_float32_result(run, normal):
    a, stacked = normal("bfloat16", 3, 7, 264), normal("bfloat16", 2, 45, 264)
    out = run(gemm, a, stacked, trans_b=True, layer=np.int32(0), preferred_element_type="float32")
    exact, terms = product(a, stacked[0].T)
    assert_rounded(out, exact, "float32", terms)
