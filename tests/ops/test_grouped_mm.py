from functools import partial

import jax
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from support.experts import assert_grouped, group_ends

smoke = pytest.mark.smoke


@pytest.fixture
def check_every_grouping(implementation, rng, normal):
    """NaN fills all that must not be read, and one row, which it must not spread from."""

    def check(dtype, rows, groups, k, width, trans_b, result=None):
        options = {"trans_b": trans_b, "preferred_element_type": result, "implementation": implementation}
        call = jax.jit(partial(ops.grouped_mm, **options))
        mat_a, mat_b = normal(dtype, rows, k), normal(dtype, groups, *((width, k) if trans_b else (k, width)))
        for name, offs in group_ends(rng, rows, groups).items():
            print(name)
            ends = np.maximum.accumulate(np.r_[0, offs]).clip(0, rows)
            a, b = mat_a.copy(), mat_b.copy()
            a[ends[-1] :] = b[np.diff(ends) == 0] = np.nan
            if name == "random" and rows > 1:
                a[rows // 2, -1:] = np.nan
            assert_grouped(call(a, b, offs=offs), a, b, offs, trans_b, result)

    return check


@pytest.mark.arbitrary_indices
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(("bfloat16", 33, 8, 72, 200, False), marks=smoke),
        pytest.param(("float16", 700, 3, 200, 72, True, "float32"), marks=smoke),
        ("float16", 0, 8, 64, 64, False),
    ],
    ids=str,
)
def test_it_matches_the_reference(check_every_grouping, case):
    check_every_grouping(*case)


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(("bfloat16", 700, 3, 72, 200, False), marks=smoke),
        pytest.param(("bfloat16", 16, 60, 200, 72, True), marks=smoke),
        ("float16", 1, 1, 8, 8, False),
        ("float16", 3, 8, 1056, 64, True),
        ("float16", 64, 128, 64, 72, False, "float32"),
        ("bfloat16", 65, 1, 328, 328, True),
        ("float16", 200, 300, 72, 64, True),
        ("float16", 700, 2, 1056, 328, False),
        ("bfloat16", 700, 8, 328, 1056, True),
        ("bfloat16", 3000, 128, 64, 72, False, "float32"),
        ("float16", 8200, 32, 72, 24, True),
        ("bfloat16", 8200, 32, 24, 72, False),
        ("bfloat16", 5, 3, 0, 8, False),
    ],
    ids=str,
)
def test_the_edges_of_the_kernels_tiles(check_every_grouping, case):
    check_every_grouping(*case)


@pytest.mark.providers("cpu", "xla")
@pytest.mark.parametrize(
    "case", [("float32", 70, 20, 37, 13, False), ("float32", 2100, 1, 5, 3, True)], ids=str
)
def test_float32_and_any_size(check_every_grouping, case):
    check_every_grouping(*case)


def test_with_no_groups_every_row_is_zeros(run, normal):
    out = run(ops.grouped_mm, normal("float16", 3, 8), normal("float16", 0, 8, 8), offs=np.int32([]))
    np.testing.assert_array_equal(out, np.zeros((3, 8), "float16"), strict=True)


@pytest.mark.providers("cuda")
@pytest.mark.parametrize(("dtype", "k"), [("float32", 64), ("float16", 60)])
def test_cuda_leaves_the_rest_to_xla_with_a_warning(implementation, normal, monkeypatch, dtype, k):
    monkeypatch.setattr(providers, "_warned", set())
    a, b, offs = normal(dtype, 20, k), normal(dtype, 3, k, 16), np.int32([4, 4, 19])
    with pytest.warns(ops.FallbackWarning, match="grouped_mm"):
        out = ops.grouped_mm(a, b, offs=offs)
    assert_grouped(out, a, b, offs)
