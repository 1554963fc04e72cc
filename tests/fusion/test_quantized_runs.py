"""A `QuantizedWeight` under `fuse`."""

import jax
import numpy as np
import pytest

import infiniops_jax as ops
from support import assert_close_to_plain, assert_rounded, assert_same_bits
from support.hlo import runs_of
from support.quantized import assert_product, dequantize, random_parts
from support.references import normalized, wide

pytestmark = pytest.mark.providers("cpu", "cuda")


def weight_of(rng, format, *shape):
    return ops.QuantizedWeight.from_parts(*random_parts(rng, format, shape, group_size=64, zeros=True))


def mlp(x, up, down):
    normed, x = ops.fused_add_rms_norm(x, x, None)
    hidden = ops.silu_and_mul(ops.gemm(normed, up, alpha=1 / 16, trans_b=True, layer=1))
    return ops.gemm(hidden, down, x, trans_b=True)


@pytest.mark.smoke
@pytest.mark.parametrize(("format", "rows"), [("int4", 1), ("fp8", 5)])
def test_it_joins_a_run_and_its_folds(implementation, rng, normal, format, rows):
    arguments = (
        normal("bfloat16", rows, 256),
        weight_of(rng, format, 2, 192, 256),
        weight_of(rng, format, 256, 96),
    )
    lowered = jax.jit(ops.fuse(mlp)).lower(*arguments)
    assert runs_of(lowered) == [
        [
            ("fused_add_rms_norm", True),
            ("quantized_gemm", True),
            ("silu_and_mul", False),
            ("quantized_gemm", False),
        ]
    ]
    assert_close_to_plain(lowered.compile()(*arguments), jax.jit(mlp)(*arguments), implementation)


@pytest.mark.parametrize("norms", ["plain", "residual", "branch"])
@pytest.mark.parametrize(
    ("format", "dtype", "rows", "k", "width"),
    [
        ("int4", "bfloat16", 1, 8224, 24),
        ("fp8", "float16", 2, 8192, 40),
        pytest.param("fp8", "bfloat16", 3, 96, 8, marks=pytest.mark.smoke),  # Fewer blocks than rows.
        ("int4", "float16", 3, 8192, 72),
        pytest.param("int4", "bfloat16", 4, 4096, 136, marks=pytest.mark.smoke),
        ("fp8", "bfloat16", 4, 6176, 72),
        # A GPU runs these norms apart.
        ("int4", "bfloat16", 4, 8192, 72),
        ("fp8", "bfloat16", 5, 4096, 72),
        ("int4", "bfloat16", 8, 4096, 136),
    ],
)
def test_the_norms_of_a_verify_step(implementation, rng, normal, format, dtype, rows, k, width, norms):
    def layer(x, residual, scales, weight):
        total = x
        if norms == "branch":
            x = ops.rms_norm(x, 1 + scales[0].astype("float32"), 0.3)
        if norms == "plain":
            normed = ops.rms_norm(x, None, 0.1)
        else:
            normed, total = ops.fused_add_rms_norm(x, residual, scales[1], 0.1)
        return total, normed, ops.gemm(normed, weight, trans_b=True, preferred_element_type="float32")

    def twice(x, *others):
        """On a GPU, consecutive kernels have different numbers of threads."""
        return layer(x[0], *others), layer(x[1], *others)

    sizes = (1.5 ** rng.permutation(rows)).astype(dtype)[:, None]  # So that each row has its own scale.
    x, residual = [normal(dtype, rows, k) * sizes for _ in "ab"], normal(dtype, rows, k) / sizes
    scales, parts = [normal(dtype, k) for _ in "ab"], random_parts(rng, format, (width, k), group_size=128)
    results = jax.jit(ops.fuse(twice))(x, residual, scales, ops.QuantizedWeight.from_parts(*parts))
    for given, (total, normed, out) in zip(x, jax.device_get(results), strict=True):
        if norms == "residual":
            assert_same_bits(total, (wide(given) + wide(residual)).astype(dtype))
        elif norms == "branch":
            exact = wide(normalized(given, 1 + wide(scales[0]), 0.3).astype(dtype)) + wide(residual)
            assert_close_to_plain(total, exact.astype(dtype), "cuda")  # The branch may round the other way.
        assert_rounded(normed, normalized(total, None if norms == "plain" else scales[1], 0.1), dtype)
        assert_product(out, normed, dequantize(*parts), implementation=implementation, dtype="float32")


def test_outside_jit_it_may_be_an_argument_or_a_closure(implementation, rng, normal):
    def layer(x, weight):
        return ops.silu_and_mul(ops.gemm(ops.rms_norm(x, None), weight, trans_b=True))

    x, weight = normal("float16", 2, 72), weight_of(rng, "int4", 10, 72)
    fused = [ops.fuse(layer)(x, weight), ops.fuse(lambda x: layer(x, weight))(x)]
    assert_close_to_plain(fused, [layer(x, weight)] * 2, implementation)


@pytest.mark.parametrize(
    ("cut", "of_exact", "copies"),
    [
        ((1, 3, 1, 0), np.s_[8:24], 0),
        ((2, 4, 1, 1), np.s_[:, 64:], 0),
        ((0, 4, 2, 1), np.s_[:, np.r_[:32, 64:96]], 2),
    ],
    ids=["rows", "columns", "every other group"],
)
def test_a_slice_is_copied_only_if_its_octets_have_gaps(implementation, rng, normal, cut, of_exact, copies):
    def function(x, weight):
        x = ops.rms_norm(x, None)
        part = jax.tree.map(lambda leaf: jax.lax.slice_in_dim(leaf, *cut), weight)
        return x, ops.gemm(x, part, trans_b=True)

    parts = random_parts(rng, "int4", (32, 128), group_size=32)
    exact, weight = dequantize(*parts)[of_exact], ops.QuantizedWeight.from_parts(*parts)
    x = normal("float16", 2, exact.shape[1])
    lowered = jax.jit(ops.fuse(function)).lower(x, weight)
    assert [step.operator for step in runs_of(lowered)[0]].count("copy") == copies
    normed, out = jax.device_get(lowered.compile()(x, weight))
    assert_product(out, normed, exact, implementation=implementation)


def test_flax_state_may_hold_one(implementation, rng, normal):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Linear(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(weight_of(rng, "int4", 16, 64))

        def __call__(self, x):
            return ops.gemm(ops.rms_norm(x, None), self.weight.get_value(), trans_b=True)

    model, x = Linear(), normal("float16", 2, 64)
    fused = [ops.fuse(model)(x), nnx.jit(ops.fuse(Linear.__call__))(model, x)]
    assert_close_to_plain(fused, [model(x)] * 2, implementation)
