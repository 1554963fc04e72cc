"""The operators other than attention on drawn shapes, dtypes and options, against float64."""

import jax
import numpy as np
from hypothesis import strategies as st

import infiniops_jax as ops
from support import assert_rounded, assert_same_bits
from support import indexed_cases as cases
from support.conversion import COPY_DTYPES, assert_converted, awkward_values
from support.draws import DTYPES, LEADING_AXES, SEEDS, WIDTHS, near, normal, one_of
from support.quantized import assert_product, dequantize, random_parts
from support.references import first_largest, gated, normalized

SPREADS = one_of(1, 1e-3, 30, 5000)
ROWS = st.tuples(DTYPES, LEADING_AXES, WIDTHS, SPREADS, SEEDS)
NORM_OPTIONS = st.tuples(st.booleans(), one_of(1e-6, 1e-5, 0.25))
WEIGHT_FORMATS = st.tuples(
    one_of("int4", "fp8"), one_of(128, 32, 64, None), one_of(1, 128, None), st.booleans(), DTYPES
)


def spread_out(rng, dtype, spread, *shape):
    return np.asarray(spread * normal(rng, "float32", *shape)).astype(dtype)


def test_embedding(for_all, run):
    @for_all(cases.EMBEDDINGS, examples=30)
    def _(case):
        arguments = cases.embedding_arguments(**case)
        cases.check_embedding(run(ops.embedding, **arguments), **arguments)


def test_rotary_embedding(for_all, run):
    @for_all(cases.rotaries(), examples=25)
    def _(case):
        arguments = cases.rotary_arguments(**case)
        cases.check_rotary(run(ops.rotary_embedding, **arguments), **arguments)


def test_reshape_and_cache_flash(for_all, run):
    @for_all(cases.CACHE_WRITES, examples=30)
    def _(case):
        arguments = cases.cache_write_arguments(**case)
        cases.check_cache_write(run(ops.reshape_and_cache_flash, **arguments), **arguments)


def test_gemm(for_all, run, run_fused):
    @for_all(cases.GEMMS, examples=50)
    def _(case):
        arguments = cases.gemm_arguments(**case)
        call = run_fused if case["seed"] % 2 else run
        cases.check_gemm(call(ops.gemm, **arguments), **arguments)


def test_gemm_on_quantized_weights(for_all, run, run_fused, implementation):
    @for_all(st.tuples(cases.GEMMS, WEIGHT_FORMATS), examples=10)
    def _(drawn):
        case, (format, group_size, block_rows, zeros, scale_dtype) = drawn
        if (implementation, case["dtype"]) == ("cuda", "float32"):
            case = case | {"dtype": "bfloat16"}
        arguments = cases.gemm_arguments(**case | {"trans_b": True})
        blocks = {"group_size": group_size, "block_rows": block_rows, "zeros": zeros, "dtype": scale_dtype}
        parts = random_parts(np.random.default_rng(case["seed"]), format, arguments.pop("b").shape, **blocks)

        def linear(values, scales, zeros, **arguments):
            return ops.gemm(b=ops.QuantizedWeight.from_parts(values, scales, zeros), **arguments)

        out = (run_fused if case["seed"] % 2 else run)(linear, *parts, **arguments)
        a = arguments["a"].swapaxes(-1, -2) if case["trans_a"] else arguments["a"]
        weight = dequantize(*parts)[... if case["layer"] is None else case["layer"]]
        terms = (arguments[name] for name in ("c", "alpha", "beta"))
        dtype = arguments["preferred_element_type"]
        assert_product(out, a, weight, *terms, implementation=implementation, dtype=dtype)


def test_rms_norm(for_all, run):
    @for_all(st.tuples(ROWS, NORM_OPTIONS), examples=20)
    def _(drawn):
        (dtype, leading, width, spread, seed), (weighted, epsilon) = drawn
        rng = np.random.default_rng(seed)
        x = spread_out(rng, dtype, spread, *leading, width)
        weight = normal(rng, dtype, width) if weighted else None
        assert_rounded(run(ops.rms_norm, x, weight, epsilon), normalized(x, weight, epsilon), dtype)


def test_fused_add_rms_norm(for_all, run):
    @for_all(st.tuples(ROWS, NORM_OPTIONS), examples=20)
    def _(drawn):
        (dtype, leading, width, spread, seed), (weighted, epsilon) = drawn
        rng = np.random.default_rng(seed)
        x, residual = spread_out(rng, dtype, spread, 2, *leading, width)
        weight = normal(rng, dtype, width) if weighted else None
        out, total = run(ops.fused_add_rms_norm, x, residual, weight, epsilon)
        assert_same_bits(total, x + residual)
        assert_rounded(out, normalized(total, weight, epsilon), dtype)


def test_silu_and_mul(for_all, run):
    @for_all(ROWS, examples=20)
    def _(drawn):
        dtype, leading, width, spread, seed = drawn
        rng = np.random.default_rng(seed)
        gate, up = spread_out(rng, dtype, spread, *leading, width), normal(rng, dtype, *leading, width)
        x = np.concatenate([gate, up.clip(-2, 2).astype(dtype)], -1)  # The product must fit in float16.
        exact = gated(x)
        # float32 holds the exponent to within its own size, and the exponential magnifies that.
        terms = abs(exact) * np.maximum(1, -gate.astype(np.float64) / 16)
        assert_rounded(run(ops.silu_and_mul, x), exact, dtype, terms)


@st.composite
def copies(draw):
    shape = (*draw(LEADING_AXES), *draw(st.tuples(WIDTHS) | st.just(())))
    kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
    source_shape = tuple(draw(one_of(size, size, size, 1)) for size in kept)
    dtypes = DTYPES | one_of(*COPY_DTYPES)
    return draw(dtypes), source_shape, draw(dtypes), shape, draw(SEEDS)


def test_copy(for_all, run):
    @for_all(copies(), examples=50)
    def _(drawn):
        source_dtype, source_shape, dtype, shape, seed = drawn
        src = awkward_values(np.random.default_rng(seed), source_dtype, source_shape)
        with jax.enable_x64("64" in source_dtype + dtype):
            out = run(ops.copy, src, np.ones(shape, dtype))
        assert_converted(out, np.broadcast_to(src, shape), dtype)


@st.composite
def searches(draw):
    shape = draw(st.lists(st.integers(1, 5), max_size=3))
    if draw(one_of(True, True, True, False)):
        shape.insert(draw(st.integers(0, len(shape))), draw(WIDTHS | near(8192, 20_000)))
    rank = max(len(shape), 1)
    return {
        "dtype": draw(DTYPES),
        "shape": tuple(shape),
        "dim": draw(st.integers(-rank, rank - 1) | st.none()),
        "keepdim": draw(st.booleans()),
        # What most values are, and what a few are.
        "most": draw(one_of("normal", "ties", -np.inf, -0.0)),
        "few": draw(st.lists(one_of(np.nan, -np.nan, np.inf, 0.0, -np.inf, 9.0), max_size=3)),
        "seed": draw(SEEDS),
    }


def test_argmax(for_all, run):
    def check(dtype, shape, dim, keepdim, most, few, seed):
        rng = np.random.default_rng(seed)
        x = normal(rng, "float32", *shape)
        x[...] = {"normal": x, "ties": x.round().clip(max=1)}.get(most, most)
        for value in few:
            x.flat[rng.integers(x.size, size=5)] = value
        x = x.astype(dtype)
        expected = first_largest(x, dim if shape else None, keepdim)
        np.testing.assert_array_equal(run(ops.argmax, x, dim, keepdim), expected, strict=True)

    for_all(searches(), examples=30)(lambda case: check(**case))
