import numpy as np
import pytest

from infiniops_jax import rotary_embedding
from support import FLOATS, assert_rounded
from support.references import rotated


def check(out, heads, angles, **options):
    exact, terms = rotated(heads, angles, **options)
    assert_rounded(out.reshape(heads.shape), exact, heads.dtype, terms)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize(("head_size", "width", "offset"), [(128, 128, 0), (64, 32, 16), (11, 6, 3)])
def test_matches_reference(run, rng, normal, dtype, is_neox, head_size, width, offset):
    positions, table = rng.integers(30, size=7), normal("float32", 30, width)
    q, k = normal(dtype, 7, 6, head_size), normal(dtype, 7, 2, head_size)
    outs = run(rotary_embedding, positions, q, k, head_size, table, is_neox, offset)
    for out, heads in zip(outs, (q, k), strict=True):
        check(out, heads, table[positions], is_neox=is_neox, offset=offset)


@pytest.mark.parametrize(("dtype", "table_dtype"), [("bfloat16", "bfloat16"), ("float32", "float16")])
def test_flat_heads_in_a_batch_rotated_back_with_no_key(run, rng, normal, dtype, table_dtype):
    positions, table, q = (
        rng.integers(30, size=(2, 3)),
        normal(table_dtype, 30, 32),
        normal(dtype, 2, 3, 4, 32),
    )
    out, key = run(rotary_embedding, positions, q.reshape(2, 3, 128), None, 32, table, True, inverse=True)
    assert (out.shape, key) == ((2, 3, 128), None)
    check(out, q, table[positions], inverse=True)


@pytest.mark.smoke
def test_a_traced_position_out_of_range_gives_nan(run, normal):
    table, q, k = normal("float32", 5, 32), normal("bfloat16", 3, 4, 64), normal("bfloat16", 3, 2, 64)
    for out, heads in zip(
        run(rotary_embedding, np.int32([5, 4, -1]), q, k, 64, table, True), (q, k), strict=True
    ):
        assert np.isnan(out[[0, 2]]).all()
        check(out[1], heads[1], table[4])
