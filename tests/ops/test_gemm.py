import numpy as np
import pytest

from infiniops_jax import gemm
from support import FLOATS, assert_rounded
from support.references import product


def check(out, dtype, a, b, c=None, **factors):
    exact, terms = product(a, b, c, **factors)
    assert_rounded(out, exact, dtype, terms)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "width", "k"),
    [
        (1, 1, 8),
        (1, 100, 4104),
        (2, 7, 13),
        (4, 19, 520),
        (5, 9, 64),
        (8, 33, 576),
        (9, 70, 1032),
        (16, 4500, 72),
        (17, 40, 64),
        (0, 4, 8),
        (2, 3, 0),
    ],
)
def test_linear_layer(run, normal, dtype, rows, width, k):
    a, weight = normal(dtype, rows, k), normal(dtype, width, k)
    check(run(gemm, a, weight, trans_b=True), dtype, a, weight.T)


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(
    ("rows", "width", "k"),
    [
        # Each tile of the one-row kernel, and a K that is too much for it.
        pytest.param(1, 24, 1032, marks=pytest.mark.smoke),
        (1, 16, 10248),
        (1, 16, 16392),
        (1, 8, 32776),
        # Every number of splits that a cluster has, then a grid of several waves.
        *((20, 64 * (220 // splits) - 8, 584) for splits in range(2, 9)),
        pytest.param(8, 30_000, 72, marks=pytest.mark.smoke),
        # Tiles of 40, 48 and 56 columns, the last one partial.
        (17, 5003, 136),
        pytest.param(4, 6100, 200, marks=pytest.mark.smoke),
        (5, 14_330, 72),
        (1, 26_008, 584),
        (64, 26_120, 200),
        (33, 136, 9000),
        (64, 200, 4096),
        # As [in, out], these rows do not start on 16 bytes.
        pytest.param(3, 77, 264, marks=pytest.mark.smoke),
        (1, 1, 8),
        (20, 130, 1288),
        (64, 4100, 72),
        # The same, in wider blocks.
        pytest.param(3, 40_001, 72, marks=pytest.mark.smoke),
        (20, 40_003, 200),
        (3, 10_002, 584),
        (20, 10_005, 72),
        (50, 40_007, 392),
    ],
)
def test_a_decode_batch_with_a_bias(run, normal, rows, width, k, trans_b):
    a, b, c = normal("bfloat16", rows, k), normal("bfloat16", k, width), normal("bfloat16", width)
    check(run(gemm, a, b.T if trans_b else b, c, trans_b=trans_b), "bfloat16", a, b, c)


@pytest.mark.parametrize(("trans_a", "trans_b"), [(False, False), (True, False), (True, True)])
def test_transposes(run, normal, trans_a, trans_b):
    a, b = normal("bfloat16", 5, 24), normal("bfloat16", 24, 19)
    out = run(gemm, a.T if trans_a else a, b.T if trans_b else b, trans_a=trans_a, trans_b=trans_b)
    check(out, "bfloat16", a, b)


@pytest.mark.parametrize("shape", [(), (21,), (3, 1), (2, 3, 21)])
def test_adds_a_broadcast_c(run, normal, shape):
    a, weight, c = normal("float16", 2, 3, 40), normal("float16", 21, 40), normal("float16", *shape)
    check(run(gemm, a, weight, c, 0.5, -2.0, trans_b=True), "float16", a, weight.T, c, alpha=0.5, beta=-2.0)


def test_c_is_not_read_when_beta_is_zero(run, normal):
    a, weight = normal("bfloat16", 2, 16), normal("bfloat16", 8, 16)
    out = run(gemm, a, weight, np.full(8, np.nan, "bfloat16"), beta=0, trans_b=True)
    check(out, "bfloat16", a, weight.T)


@pytest.mark.smoke
@pytest.mark.parametrize("rows", [1, 6, 13])
def test_picks_a_layer_and_leaves_float32_unrounded(run, normal, rows):
    a, weights = normal("bfloat16", rows, 264), normal("bfloat16", 3, 50, 264)
    out = run(gemm, a, weights, trans_b=True, layer=np.int32(2), preferred_element_type="float32")
    check(out, "float32", a, weights[2].T)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("layer", [-1, 3])
def test_a_traced_layer_out_of_range_gives_nan(run, normal, rows, layer):
    out = run(
        gemm, normal("float16", rows, 16), normal("float16", 3, 8, 16), trans_b=True, layer=np.int32(layer)
    )
    assert np.isnan(out).all()


@pytest.mark.smoke
def test_a_batch_of_products(run, normal):
    a, b, c = (
        normal("bfloat16", 2, 3, 4, 40),
        normal("bfloat16", 2, 2, 3, 19, 40),
        normal("bfloat16", 3, 1, 19),
    )
    check(run(gemm, a, b, c, trans_b=True, layer=np.int32(1)), "bfloat16", a, b[1].swapaxes(-1, -2), c)


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rows", "width", "k"),
    [
        # The edges of a tile's rows, columns and K, and more stages than the ring has.
        ("bfloat16", 1, 8, 8),
        pytest.param("bfloat16", 15, 72, 1160, marks=pytest.mark.smoke),
        ("float16", 17, 32, 128),
        ("bfloat16", 32, 40, 904),
        pytest.param("float16", 65, 104, 648, marks=pytest.mark.smoke),
        ("bfloat16", 256, 24, 136),
        ("float16", 20, 16, 0),
    ],
)
def test_a_decode_batch_on_stacked_weights(run, normal, dtype, rows, width, k, trans_b):
    a, b, c = normal(dtype, rows, k), normal(dtype, k, width), normal(dtype, rows, 1)
    stacked = np.stack([np.full_like(b, np.nan), b, np.full_like(b, np.nan)])
    stacked = stacked.swapaxes(1, 2) if trans_b else stacked
    out = run(gemm, a, stacked, c, 0.5, 2.0, trans_b=trans_b, layer=np.int32(1))
    check(out, dtype, a, b, c, alpha=0.5, beta=2.0)


def test_stacked_weights_with_leading_axes_an_odd_width_and_a_float32_result(run, normal):
    a, stacked = normal("bfloat16", 3, 7, 264), normal("bfloat16", 2, 45, 264)
    out = run(gemm, a, stacked, trans_b=True, layer=np.int32(0), preferred_element_type="float32")
    check(out, "float32", a, stacked[0].T)
