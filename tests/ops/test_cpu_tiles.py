"""The edges of the CPU kernels' tiles, for vectors of 4, 8 and 16 lanes."""

import numpy as np
import pytest

from infiniops_jax import argmax, gemm
from support import FLOATS, assert_rounded, assert_same_bits
from support.attention_cases import KvcacheCase, VarlenCase
from support.references import product

pytestmark = pytest.mark.providers("cpu")

EVERY_BIAS = {"window_size": (1500, 1), "softcap": 5.0, "alibi": "per sequence"}


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "width", "k"),
    [
        # Each tile of the streaming kernel, up to the first band of the blocked one.
        *((rows, 53, 75) for rows in (3, 4, 5, 6, 7, 8, 10, 11)),
        pytest.param(2, 2100, 41, marks=pytest.mark.smoke),  # Several stretches of columns.
        pytest.param(12, 1601, 57, marks=pytest.mark.smoke),
        (16, 7, 4131),  # Several slabs, for one band and for many.
        pytest.param(277, 50, 1001, marks=pytest.mark.smoke),  # Two blocks of unequal size.
        (20, 5, 0),
    ],
)
def test_gemm(run, normal, rows, width, k, dtype, trans_b):
    a, b, c = normal(dtype, rows, k), normal(dtype, k, width), normal(dtype, rows, width)
    out = run(gemm, a, b.T if trans_b else b, c, trans_b=trans_b, preferred_element_type="float32")
    exact, terms = product(a, b, c)
    assert_rounded(out, exact, "float32", terms)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_row_of_a_verify_step_has_the_bits_that_it_has_alone(run, normal, dtype):
    a, b = normal(dtype, 4, 1000), normal(dtype, 53, 1000)
    together, *alone = (
        run(gemm, rows, b, trans_b=True, preferred_element_type="float32") for rows in (a, *a[:, None])
    )
    assert_same_bits(together, np.vstack(alone))


@pytest.mark.smoke
@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("rows", [3, 4, 21, 290])
def test_a_batch_of_transposed_products(run, normal, rows, trans_b):
    a, b, c = normal("bfloat16", 3, rows, 37), normal("bfloat16", 3, 37, 50), normal("bfloat16", rows, 1)
    out = run(gemm, a.mT, b.mT if trans_b else b, c, trans_a=True, trans_b=trans_b)
    exact, terms = product(a, b, c)
    assert_rounded(out, exact, "bfloat16", terms)


@pytest.mark.parametrize("trans_b", [False, True])
@pytest.mark.parametrize("rows", [2, 19])
def test_a_nan_stays_in_its_row_and_column(run, normal, rows, trans_b):
    a, b = normal("bfloat16", rows, 37), normal("bfloat16", 37, 21)
    a[1, 0] = b[0, 20] = b[36, 3] = np.nan
    exact, terms = product(a, b)
    assert_rounded(run(gemm, a, b.T if trans_b else b, trans_b=trans_b), exact, "bfloat16", terms)


@pytest.mark.parametrize("options", [{"causal": True}, EVERY_BIAS], ids=["causal", "biases"])
@pytest.mark.parametrize(
    ("group", "queries"),
    # Up to 32 rows stream the keys. More have bands of rows, in tiles of up to 192.
    [(1, 1), (2, 1), (3, 1), (5, 1), (2, 4), (3, 3), (4, 8), (33, 1), (4, 48), (7, 28)],
)
def test_attention_with_one_and_several_splits(run_and_check, group, queries, options):
    lengths = (255, 256, 1023, 1024, 4500)
    run_and_check(
        KvcacheCase(lengths=lengths, group=group, queries=queries, head_size=40, page_size=16, **options)
    )


@pytest.mark.smoke
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("head_size", [1, 23, 255])
def test_attention_with_odd_head_sizes(run_and_check, dtype, head_size):
    lengths = ((1, 2100), (17, 1100), (131, 140))
    run_and_check(VarlenCase(lengths=lengths, dtype=dtype, head_size=head_size, causal=True))


@pytest.mark.parametrize("queries", [1, 20])
def test_a_bad_page_in_a_later_split_spoils_its_sequence(run_and_check, queries):
    case = KvcacheCase(lengths=(2000, 2000), queries=queries, page_size=16)
    table = case.arguments()["block_table"]
    table[0, 100] = -1
    out = run_and_check(case, block_table=table)[0]
    assert np.isnan(out).all((1, 2, 3)).tolist() == [True, False]


def test_argmax_across_blocks(run):
    x = np.zeros((4, 2048), np.float32)
    x[0, [300, 900]] = 5
    x[1, [10, 700, 1500]] = np.inf, np.nan, np.nan
    x[2, [0, 1000]] = np.nan, np.inf
    x[3, [255, 1024]] = 1, np.nextafter(np.float32(1), 2)
    assert run(argmax, x, -1).tolist() == [300, 700, 0, 1024]
