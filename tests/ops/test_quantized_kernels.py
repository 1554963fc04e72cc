"""The edges of the GPU's kernels for quantised weights.

The scales are powers of two, so a kernel that rounds its weights loses nothing, and the bound is that of
float32 sums.
"""

import jax
import numpy as np
import pytest

import infiniops_jax as ops
from support import assert_close_to_plain, assert_rounded, assert_same_bits
from support.quantized import E4M3, assert_product, dequantize, product, random_parts, round_rows_to_fp8

pytestmark = pytest.mark.providers("cuda")
smoke = pytest.mark.smoke

FORMATS = {
    "int4 128": ("int4", {"group_size": 128, "dtype": "bfloat16"}),
    "int4 128 zeros": ("int4", {"group_size": 128, "zeros": True, "dtype": "float16"}),
    "int4 64": ("int4", {"group_size": 64, "dtype": "float16"}),
    "int4 32 zeros": ("int4", {"group_size": 32, "zeros": True}),
    "int4 rows zeros": ("int4", {"zeros": True, "dtype": "bfloat16"}),
    "fp8 rows": ("fp8", {}),
    "fp8 blocks": ("fp8", {"group_size": 128, "block_rows": 128, "dtype": "bfloat16"}),
    "fp8 32": ("fp8", {"group_size": 32}),
}


def weights(rng, name, *shape, activations=None):
    """A `QuantizedWeight`, and its values in float64."""
    format, options = FORMATS[name]
    parts = random_parts(rng, format, shape, **options)
    signs, exponents = np.frexp(parts.scales.astype(np.float32))
    parts = parts._replace(scales=np.ldexp(np.sign(signs), exponents).astype(parts.scales.dtype))
    return ops.QuantizedWeight.from_parts(*parts, activations), dequantize(*parts)


def linear(a, weight, c=None, **options):
    return ops.gemm(a, weight, c, trans_b=True, preferred_element_type="float32", **options)


def check(out, a, exact_weight, c=None, **factors):
    exact, terms = product(a, exact_weight, c, **factors)
    assert_rounded(np.asarray(out), exact, "float32", terms)


# A K that ends within a group, and that several warps or blocks share. An odd number of octets.
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("dtype", "rows"), [("bfloat16", (1, 7, 13, 70)), ("float16", (3, 8, 30, 200))])
def test_each_format_on_each_kernel(run, rng, normal, name, dtype, rows):
    weight, exact = weights(rng, name, 136, 2208)
    for count in rows:
        a, c = normal(dtype, count, 2208), normal(dtype, count, 136)
        check(run(linear, a, weight, c, alpha=0.5, beta=-2.0), a, exact, c, alpha=0.5, beta=-2.0)


@smoke
@pytest.mark.parametrize("name", ["int4 128 zeros", "fp8 32"])
@pytest.mark.parametrize("rows", [2, 13, 30, 130])
def test_a_stacked_weight(run, rng, normal, name, rows):
    (weight, exact), a = weights(rng, name, 2, 72, 1056), normal("bfloat16", rows, 1056)
    check(run(linear, a, weight, layer=np.int32(1)), a, exact[1])
    assert np.isnan(run(linear, a, weight, layer=jax.numpy.int32(2))).all()


@pytest.mark.parametrize(
    ("name", "rows", "width", "k"),
    [
        ("int4 128", (1, 8, 16), 70_008, 96),  # Several waves of blocks.
        ("int4 128", (1, 2, 8), 48, 28_672),  # Rows that fill shared memory, or do not fit.
        ("fp8 rows", (1, 4), 4296, 1280),  # Ranges of warps that cross tiles.
        ("int4 64", (1, 9, 40), 8, 32),
        ("int4 128", (33, 64, 96, 128, 160, 192, 224, 256, 400), 18_000, 544),  # Each height of tile.
        ("fp8 32", (64, 128, 192), 18_000, 288),
        ("fp8 rows", (2100,), 520, 96),  # Bands of rows.
    ],
)
def test_the_edges_of_the_schedules(run, rng, normal, name, rows, width, k):
    weight, exact = weights(rng, name, width, k)
    for count in rows:
        a = normal("bfloat16", count, k)
        check(run(linear, a, weight), a, exact)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 16, 256])
def test_every_fp8_value_is_decoded_exactly(run, dtype, rows):
    codes = np.arange(256, dtype=np.uint8)
    values = np.where(codes & 127 == 127, 0, codes).astype(np.uint8).view(E4M3)
    values = np.stack([np.roll(values, shift) for shift in range(256)])
    weight = ops.QuantizedWeight.from_parts(values, np.full((256, 1), 0.3, np.float32))
    out = run(linear, np.eye(rows, 256, dtype=dtype), weight)
    np.testing.assert_array_equal(out, values.T[:rows].astype(np.float32) * np.float32(0.3))


@pytest.mark.parametrize("name", ["fp8 rows", "fp8 blocks"])
@pytest.mark.parametrize(
    ("dtype", "rows", "width", "k"),
    [
        pytest.param("bfloat16", 33, 136, 1056, marks=smoke),
        ("float16", 401, 4104, 288),
        ("bfloat16", 70, 264, 16_416),  # Longer than the rounding kernel holds in registers.
    ],
)
def test_hopper_rounds_the_activations_as_numpy_does(
    run, on_hopper, rng, normal, name, dtype, rows, width, k
):
    weight, exact = weights(rng, name, width, k, activations="fp8")
    a = normal(dtype, rows, k) * (2.0 ** rng.integers(-8, 8, (rows, 1))).astype(dtype)
    a[3] = 0
    out = np.asarray(run(linear, a, weight))
    if not on_hopper:
        return check(out, a, exact)
    assert_product(out, a, exact, implementation="cuda", dtype="float32", activations="fp8")
    rounded, unrounded = round_rows_to_fp8(a) @ exact.T, a.astype(np.float64) @ exact.T
    assert np.linalg.norm(out - rounded) < np.linalg.norm(unrounded - rounded) / 4


@pytest.mark.parametrize("rows", [3, 20, 130])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_spoils_no_other(run, rng, normal, rows, bad):
    weight, _ = weights(rng, "fp8 rows", 72, 1056, activations="fp8")
    a = normal("bfloat16", rows, 1056)
    clean = np.asarray(run(linear, a, weight))
    a[1, 0] = bad
    out = np.asarray(run(linear, a, weight))
    assert not np.isfinite(out[1]).any()
    assert_same_bits(np.delete(out, 1, 0), np.delete(clean, 1, 0))


@pytest.mark.parametrize("has_branch_norm", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "rows", "k", "half"),
    [
        pytest.param("int4 128", "bfloat16", 1, 544, 72, marks=smoke),
        ("int4 32 zeros", "float16", 2, 10_272, 2200),
        ("fp8 rows", "bfloat16", 3, 4096, 2200),
        ("int4 128", "bfloat16", 4, 4096, 2200),
        ("fp8 rows", "bfloat16", 5, 288, 12),
        ("int4 128", "bfloat16", 6, 1312, 200),
        ("fp8 32", "float16", 8, 1312, 200),
        pytest.param("int4 64", "float16", 20, 288, 200, marks=smoke),
        ("fp8 blocks", "bfloat16", 16, 2048, 4104),
        ("int4 128 zeros", "bfloat16", 130, 1056, 72),
    ],
)
def test_norms_and_a_gate_fold_into_it(rng, normal, name, dtype, rows, k, half, has_branch_norm):
    def mlp(x, residual, scale, weight, bias):
        x = ops.rms_norm(x, 1 + scale.astype("float32")) if has_branch_norm else x
        x, residual = ops.fused_add_rms_norm(x, residual, scale, 0.1)
        return ops.silu_and_mul(ops.gemm(x, weight, bias, k**-0.5, trans_b=True)), x, residual

    activations = normal(dtype, rows, k), normal(dtype, rows, k), normal(dtype, k)
    arguments = *activations, weights(rng, name, 2 * half, k)[0], normal(dtype, 2 * half)
    fused, plain = jax.device_get([jax.jit(each)(*arguments) for each in (ops.fuse(mlp), mlp)])
    assert_close_to_plain(fused, plain, "cuda")


@pytest.mark.parametrize(("rows", "k"), [pytest.param(40, 544, marks=smoke), (300, 8192), (40, 8224)])
def test_a_norm_folds_into_the_rounding_of_activations(rng, normal, rows, k):
    def layer(x, residual, scale, weight):
        x, residual = ops.fused_add_rms_norm(x, residual, scale)
        return linear(x, weight), x, residual

    weight, exact = weights(rng, "fp8 rows", 72, k, activations="fp8")
    arguments = normal("bfloat16", rows, k), normal("bfloat16", rows, k), normal("bfloat16", k), weight
    (out, *fused), (_, *plain) = jax.device_get(
        [jax.jit(each)(*arguments) for each in (ops.fuse(layer), layer)]
    )
    assert_close_to_plain(fused, plain, "cuda")
    assert_product(out, fused[0], exact, implementation="cuda", dtype="float32", activations="fp8")
    # If nothing else reads the normed rows, they are not stored.
    assert_same_bits(jax.jit(ops.fuse(lambda *arrays: layer(*arrays)[0]))(*arguments), out)


@pytest.mark.parametrize("rows", [1, 16, 130])
def test_a_chain_of_products_waits_for_each_input(rng, normal, rows):
    def chain(x, first, second):
        for weight in (first, second) * 4:
            x = ops.gemm(x, weight, alpha=1 / 128, trans_b=True)
        return x

    first, _ = weights(rng, "int4 128", 2176, 2176)
    second, _ = weights(rng, "fp8 rows", 2176, 2176, activations="fp8")
    fused, plain = jax.jit(ops.fuse(chain)), jax.jit(chain)
    for _ in range(10):
        x = normal("bfloat16", rows, 2176)
        assert_same_bits(fused(x, first, second), plain(x, first, second))
