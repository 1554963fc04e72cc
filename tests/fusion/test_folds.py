"""Each fold against the same operators run apart, and against the references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from support import assert_close_to_plain, assert_rounded, assert_same_bits
from support.hlo import runs_of
from support.references import gated, normalized, product, rotated, wide

pytestmark = pytest.mark.providers("cpu", "cuda")
smoke = pytest.mark.smoke


def both_ways(function, *arguments):
    """Its results with and without `fuse`. All of it must be offered as one kernel."""
    lowered = jax.jit(ops.fuse(function)).lower(*arguments)
    (run,) = runs_of(lowered)
    assert [step.folds for step in run] == [True] * (len(run) - 1) + [False]
    return jax.device_get((lowered.compile()(*arguments), jax.jit(function)(*arguments)))


@pytest.mark.parametrize("trans_b", [True, False])
@pytest.mark.parametrize(
    ("dtype", "rows", "k", "half"),
    [
        pytest.param("bfloat16", 1, 520, 72, marks=smoke),
        pytest.param("float16", 2, 1096, 200, marks=smoke),
        ("float16", 1, 8, 4),
        ("float16", 1, 4096, 1004),
        ("bfloat16", 1, 10240, 24),
        ("bfloat16", 1, 10248, 16),
        ("bfloat16", 2, 5632, 20),
        ("float16", 2, 64, 26_000),
        ("bfloat16", 5, 264, 136),
        ("float16", 16, 2048, 68),
        pytest.param("bfloat16", 33, 328, 64, marks=smoke),
        pytest.param("bfloat16", 130, 1032, 72, marks=smoke),
        ("float16", 600, 200, 4104),
        ("float16", 64, 1024, 5000),
    ],
)
def test_norm_gemm_and_gate(implementation, on_hopper, normal, dtype, rows, k, half, trans_b):
    if implementation == "cuda" and rows > 64 and not on_hopper:
        pytest.skip("that gemm is XLA's dot, which has no folds")

    def function(x, residual, scale, weight, bias):
        x, residual = ops.fused_add_rms_norm(x, residual, scale, 0.1)
        return ops.silu_and_mul(ops.gemm(x, weight, bias, k**-0.5, trans_b=trans_b)), x, residual

    weight = normal(dtype, 2 * half, k) if trans_b else normal(dtype, k, 2 * half)
    arguments = normal(dtype, rows, k), normal(dtype, rows, k), normal(dtype, k), weight
    fused, plain = both_ways(function, *arguments, normal(dtype, 2 * half))
    assert_close_to_plain(fused, plain, implementation)
    assert_same_bits(fused[2], plain[2])


@pytest.mark.parametrize(
    ("rows", "k", "half"), [(2, 4096, 72), (3, 8192, 40), (4, 264, 14_330), (8, 200, 6100), (20, 136, 5003)]
)
def test_the_mlp_of_a_verify_step(implementation, normal, rows, k, half):
    """On Hopper, the wide ones have tiles of 56, 48 and 40 gates."""

    def function(x, residual, scale, weight):
        x, residual = ops.fused_add_rms_norm(x, residual, scale, 0.1)
        return ops.silu_and_mul(ops.gemm(x, weight, alpha=k**-0.5, trans_b=True)), x, residual

    x, residual, scale, weight = (
        normal("bfloat16", *shape) for shape in [(rows, k), (rows, k), (k,), (2 * half, k)]
    )
    (out, normed, total), _ = both_ways(function, x, residual, scale, weight)
    assert_same_bits(total, (wide(x) + wide(residual)).astype("bfloat16"))
    assert_rounded(normed, normalized(total, scale, 0.1), "bfloat16")
    assert_near(out, gated(product(normed, weight.T, alpha=k**-0.5)[0].astype("bfloat16"), "silu_and_mul"))


def test_a_norm_into_a_wide_gemm(implementation, normal):
    arguments = normal("float16", 1, 328), normal("float16", 328, 26_008) / 16
    assert_close_to_plain(
        *both_ways(lambda x, w: ops.gemm(ops.rms_norm(x, None), w), *arguments), implementation
    )


@pytest.mark.parametrize("gate", [ops.silu_and_mul, ops.gelu_and_mul, ops.gelu_tanh_and_mul])
@pytest.mark.parametrize("rows", [pytest.param(1, marks=smoke), 2, 40, 300])
def test_a_gate_sees_rounded_products_and_so_gives_the_same_bits(implementation, rng, gate, rows):
    # Small integers, so that every sum is exact in float32, in any order.
    x, weight = (rng.integers(-3, 4, shape).astype("bfloat16") for shape in [(rows, 512), (202, 512)])
    assert_same_bits(*both_ways(lambda x, w: gate(ops.gemm(x, w, alpha=0.0123, trans_b=True)), x, weight))


@pytest.mark.parametrize("adds_residual", [False, True])
@pytest.mark.parametrize("trans_b", [True, False])
@pytest.mark.parametrize("rows", [pytest.param(1, marks=smoke), 2, 33])
def test_a_float32_norm_weight_before_a_gemm(implementation, normal, rows, trans_b, adds_residual):
    def function(x, scale, weight):
        x = ops.fused_add_rms_norm(x, x, scale)[0] if adds_residual else ops.rms_norm(x, scale)
        return ops.silu_and_mul(ops.gemm(x, weight, alpha=1 / 16, trans_b=trans_b)), x

    arguments = normal("bfloat16", rows, 256), 1 + normal("float32", 256), normal("bfloat16", 256, 256)
    fused, plain = both_ways(function, *arguments)
    assert_close_to_plain(fused, plain, implementation)
    assert_same_bits(fused[1], plain[1])


@pytest.mark.parametrize("rows", [1, 2])
def test_a_gemm_sees_the_rounded_norm(implementation, normal, rows):
    def function(x, scale, identity):
        x = ops.rms_norm(x, scale)
        return x, ops.gemm(x, identity, trans_b=True, preferred_element_type="float32")

    (normed, product), _ = both_ways(
        function, normal("bfloat16", rows, 264), normal("bfloat16", 264), np.eye(264, dtype="bfloat16")
    )
    np.testing.assert_array_equal(product, normed.astype(np.float32))


@pytest.mark.arbitrary_indices
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("layer", [1, -1, 2, 2**31 - 1])
def test_a_bad_layer_spoils_the_product_and_not_the_norm(implementation, normal, rows, layer):
    def function(x, weights, layer):
        x = ops.rms_norm(x, None)
        return x, ops.silu_and_mul(ops.gemm(x, weights, trans_b=True, layer=layer))

    fused, plain = both_ways(
        function, normal("float16", rows, 64), normal("float16", 2, 48, 64) / 8, np.int32(layer)
    )
    assert [np.isnan(part).mean() for part in fused] == [0, layer != 1]
    assert_close_to_plain(fused, plain, implementation)


def one_plus(weight):
    return 1 + weight.astype(jnp.float32)


def assert_near(actual, exact):
    """For several operators in a row, where the reference rounds between them and may round the other way."""
    tolerance = 2 * float(jnp.finfo(actual.dtype).eps) * abs(exact).max()
    np.testing.assert_allclose(wide(actual), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("adds_residual", [False, True])
@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "width"),
    [
        pytest.param("bfloat16", "bfloat16", 264, marks=smoke),
        ("float16", "float16", 4099),
        ("bfloat16", "float32", 4104),
        ("float32", "float32", 31),
    ],
)
def test_a_norm_adds_a_constant_to_its_weight(
    implementation, normal, dtype, weight_dtype, width, adds_residual
):
    def function(x, zeros, weight):
        scale = weight.astype(jnp.float32) + 0.7
        return ops.fused_add_rms_norm(x, zeros, scale)[0] if adds_residual else ops.rms_norm(x, scale)

    arguments = normal(dtype, 3, width), np.zeros((3, width), dtype), normal(weight_dtype, width) / 8
    arguments = *arguments[:2], arguments[2].astype(weight_dtype)
    assert "stablehlo.add" not in jax.jit(ops.fuse(function)).lower(*arguments).as_text()
    fused, plain = both_ways(function, *arguments)
    assert_same_bits(fused, plain)
    scale = arguments[2].astype(np.float32) + np.float32(0.7)
    assert_rounded(fused, normalized(arguments[0], scale, 1e-6), dtype)


@pytest.mark.parametrize(
    "scale_of",
    [
        lambda w: 1 + w,
        lambda w: (1 + w).astype(jnp.float32),
        lambda w: 1 + w.astype(jnp.float16).astype(jnp.float32),
        lambda w: 1 + w.astype(jnp.float8_e5m2).astype(jnp.float32),
        lambda w: 1 - w.astype(jnp.float32),
        lambda w: w[0].astype(jnp.float32) + w.astype(jnp.float32),
    ],
)
def test_other_arithmetic_on_a_weight_is_kept(implementation, normal, scale_of):
    x, weight = normal("bfloat16", 3, 64), normal("bfloat16", 64)
    norm = ops.fuse(lambda x, weight: ops.rms_norm(x, scale_of(weight)))
    # On a GPU, XLA would otherwise skip the cast to fp8 itself.
    fused = jax.jit(norm, compiler_options={"xla_allow_excess_precision": False})(x, weight)
    # The kernel's own rounding, and that of a 16-bit sum, which a run may skip.
    assert_near(jax.device_get(fused), normalized(x, scale_of(jnp.asarray(weight)), 1e-6))


def test_a_16_bit_sum_is_no_weight_offset():
    function = ops.fuse(lambda x, weight: ops.rms_norm(x, 1 + weight))
    ones = np.ones(8, "bfloat16")
    assert "weight_offset" not in str(jax.make_jaxpr(function)(ones, ones))


@pytest.mark.parametrize("definition_only", [False, True])
def test_a_weight_offset_under_grad_and_vmap(implementation, normal, definition_only):
    provider = "xla" if definition_only else implementation

    def function(x, weight):
        y = ops.rms_norm(x, one_plus(weight), implementation=provider)
        y, total = ops.fused_add_rms_norm(y, x, one_plus(weight), implementation=provider)
        return (y * total).sum()

    def in_jnp(x, weight):
        def norm(x):
            return x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * (1 + weight[None])

        return (norm(norm(x) + x) * (norm(x) + x)).sum()

    x, weights = normal("float32", 3, 16), normal("float32", 2, 16)
    fused = jax.jit(ops.fuse(function))
    assert str(jax.make_jaxpr(fused)(x, weights[0])).count("weight_offset") == 2
    actual, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(each, (0, 1)), (None, 0)))(x, weights) for each in (fused, in_jnp)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), actual, expected)


def two_norms(x, residual, weights, is_swapped=False):
    branch = ops.rms_norm(x, None if weights[0] is None else one_plus(weights[0]), 0.3)
    terms = (residual, branch) if is_swapped else (branch, residual)
    return ops.fused_add_rms_norm(*terms, 2 + weights[1].astype(jnp.float32), 0.1)


def check_two_norms(results, x, residual, weights):
    normed, total = results
    branch = normalized(x, None if weights[0] is None else 1 + wide(weights[0]), 0.3).astype(x.dtype)
    assert_near(total, wide(branch) + wide(residual))
    assert_rounded(normed, normalized(total, 2 + wide(weights[1]), 0.1), x.dtype)


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rows", "width"),
    [
        pytest.param("bfloat16", 3, 2560, marks=smoke),
        pytest.param("float16", 2, 5376, marks=smoke),
        ("bfloat16", 11, 128),
        ("float16", 9, 1027),
        ("float32", 2, 264),
    ],
)
def test_a_branch_s_norm_and_the_next(implementation, normal, dtype, rows, width, is_swapped):
    arguments = normal(dtype, rows, width), normal(dtype, rows, width), [normal(dtype, width) for _ in "ab"]
    fused, plain = both_ways(lambda *given: two_norms(*given, is_swapped), *arguments)
    jax.tree.map(assert_same_bits, fused, plain)
    check_two_norms(fused, *arguments)


@pytest.mark.parametrize(
    ("dtype", "rows", "k", "has_weight"),
    [
        pytest.param("bfloat16", 1, 2560, True, marks=smoke),
        ("float16", 1, 520, False),
        ("bfloat16", 1, 8192, True),
        ("bfloat16", 1, 8200, True),
        ("float16", 2, 264, True),
        ("bfloat16", 16, 264, True),
    ],
)
def test_two_norms_gemm_and_gate(implementation, normal, dtype, rows, k, has_weight):
    def function(x, residual, weights, matrix):
        x, residual = two_norms(x, residual, weights)
        return ops.gelu_tanh_and_mul(ops.gemm(x, matrix, alpha=k**-0.5, trans_b=True)), (x, residual)

    weights = [normal(dtype, k) if has_weight else None, normal(dtype, k)]
    arguments, matrix = (normal(dtype, rows, k), normal(dtype, rows, k), weights), normal(dtype, 44, k)
    (out, norms), plain = both_ways(function, *arguments, matrix)
    assert_close_to_plain((out, norms), plain, implementation)
    check_two_norms(norms, *arguments)
    assert_near(out, gated(product(norms[0], matrix.T, alpha=k**-0.5)[0].astype(dtype), "gelu_tanh_and_mul"))


@pytest.mark.parametrize("trans_b", [True, False])
@pytest.mark.parametrize("rows", [1, pytest.param(2, marks=smoke)])
def test_a_weight_offset_before_a_gemm(implementation, normal, rows, trans_b):
    def function(x, weight, identity):
        return ops.gemm(ops.rms_norm(x, one_plus(weight)), identity, trans_b=trans_b)

    x, weight = normal("bfloat16", rows, 264), normal("bfloat16", 264)
    fused, _ = both_ways(function, x, weight, np.eye(264, dtype="bfloat16"))
    assert_rounded(fused, normalized(x, 1 + wide(weight), 1e-6), "bfloat16")


def attention_arguments(
    normal, rng, dtype, size, lengths, tokens=1, group=4, rotary_dim=None, cache_dtype=None
):
    pages, batch = -(-(max(lengths) + tokens) // 16), len(lengths)
    angles = rng.uniform(0, 7, (50, (rotary_dim or size) // 2))
    return {
        "packed": normal(dtype, batch, tokens, 2 * (group + 2), size),
        "scales": [normal(dtype, size) for _ in "qk"],
        "positions": rng.integers(50, size=(batch, tokens), dtype=np.int32),
        "angles": np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32),
        "caches": [normal(cache_dtype or dtype, batch * pages, 16, 2, size) for _ in "kv"],
        "cache_seqlens": np.array(lengths, np.int32),
        "block_table": rng.permutation(batch * pages).reshape(batch, -1).astype(np.int32),
    }


def rotate(packed, scales, positions, angles, norms="", is_neox=True, inverse=False, adds_one=False):
    scales = [one_plus(scale) if adds_one else scale for scale in scales]
    q, k, v = jnp.split(packed, [packed.shape[-2] - 4, packed.shape[-2] - 2], axis=-2)
    k = ops.rms_norm(k, scales[1], 0.3) if "k" in norms else k
    q = ops.rms_norm(q, scales[0] if "k" in norms else None) if "q" in norms else q
    return *ops.rotary_embedding(positions, q, k, q.shape[-1], angles, is_neox, inverse=inverse), v


def attend(caches, cache_seqlens, block_table, **heads):
    q, k, v = rotate(**heads)
    return ops.flash_attn_with_kvcache(
        q, *caches, k, v, causal=True, cache_seqlens=cache_seqlens, block_table=block_table
    )


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        pytest.param(("bfloat16", 128, [160]), {"norms": "qk"}, marks=smoke),
        pytest.param(("float16", 64, [0, -1, 300, 31]), {}, marks=smoke),
        pytest.param(("bfloat16", 256, [1100, 31], 1, 2), {"norms": "qk", "adds_one": True}, marks=smoke),
        (("float16", 80, [5, 127], 2, 7, 32), {"norms": "qk", "inverse": True}),
        (("float16", 256, [70, 15], 4, 1), {"norms": "q", "is_neox": False}),
        (("bfloat16", 96, [2000], 1, 16, 48), {"norms": "k", "is_neox": False}),
        (("bfloat16", 64, list(range(0, 350, 5))), {"norms": "qk"}),
        # Several sequences for each of a GPU's blocks.
        pytest.param(("bfloat16", 128, [*range(60)] * 9), {"norms": "qk"}, marks=smoke),
        (("float16", 128, [9, 200], 1, 4, None, "float8_e4m3fn"), {}),
        # Steps that verify drafts, with 17 to 64 rows for a KV head.
        pytest.param(("bfloat16", 128, [700, -1, 60], 4, 7), {"norms": "qk"}, marks=smoke),
        (("bfloat16", 128, [*range(60)] * 4, 8, 8), {}),
        (("float16", 80, [2000], 9, 4, 32), {"norms": "qk", "is_neox": False}),
        (("bfloat16", 256, [25, 300], 33, 1), {"norms": "qk", "adds_one": True}),
        (("float16", 64, [9, 200], 8, 4, None, "float8_e4m3fn"), {}),
        # The GPU runs these apart.
        (("float16", 64, [40], 17), {"norms": "qk"}),
        (("float16", 40, [40]), {"norms": "qk"}),
    ],
)
def test_head_norms_rotary_and_attention(implementation, normal, rng, shape, options):
    fused, plain = both_ways(
        lambda given: attend(**given, **options), attention_arguments(normal, rng, *shape)
    )
    assert_close_to_plain(fused, plain, implementation)
    assert_same_bits(fused[2], plain[2])


@pytest.mark.parametrize("has_tree", [False, True])
def test_flat_tokens_fold_into_attention_with_a_window_or_a_tree(implementation, normal, rng, has_tree):
    arguments = attention_arguments(normal, rng, "bfloat16", 128, [160, 3], tokens=6, group=7)
    mask = {"tree_mask": rng.random((2, 6, 6)) < 0.5} if has_tree else {"window_size": (70, 0)}

    def verify(given):
        flat = [given[name].reshape(12, *given[name].shape[2:]) for name in ("packed", "positions")]
        heads = rotate(flat[0], given["scales"], flat[1], given["angles"], norms="qk")
        q, k, v = (x.reshape(2, 6, -1, 128) for x in heads)
        places = {name: given[name] for name in ("cache_seqlens", "block_table")}
        return ops.flash_attn_with_kvcache(q, *given["caches"], k, v, **places, **mask)

    assert_close_to_plain(*both_ways(verify, arguments), implementation)


@pytest.mark.parametrize(
    "dtypes",
    [pytest.param(("float32", "float32"), marks=smoke), ("float32", "bfloat16"), ("bfloat16", "float32")],
)
def test_float32_weights_of_head_norms(implementation, normal, rng, dtypes):
    arguments = attention_arguments(normal, rng, "bfloat16", 128, [160, 3])
    arguments["scales"] = [normal(dtype, 128) for dtype in dtypes]
    fused, plain = both_ways(lambda given: attend(**given, norms="qk"), arguments)
    assert_close_to_plain(fused, plain, implementation)


@pytest.mark.arbitrary_indices
@pytest.mark.parametrize("position", [-1, 50, 2**31 - 1, -(2**31)])
def test_a_bad_position_spoils_its_own_row_alone(implementation, normal, rng, position):
    arguments = attention_arguments(normal, rng, "float16", 72, [3, 20, 9], rotary_dim=32)
    arguments["positions"][1] = position
    fused, plain = both_ways(lambda given: attend(**given, norms="qk"), arguments)
    assert np.isnan(fused[0]).mean((1, 2, 3)).tolist() == [0, 1, 0]
    assert_close_to_plain(fused, plain, implementation)


def prefill_arguments(normal, rng, dtype, size, tokens, group=4, rotary_dim=None):
    arguments = attention_arguments(normal, rng, dtype, size, [0], tokens, group, rotary_dim)
    heads = {name: arguments[name] for name in ("scales", "angles")}
    return heads | {name: arguments[name][0] for name in ("packed", "positions")}


def exact_heads(packed, scales, positions, angles, norms="", is_neox=True, inverse=False, adds_one=False):
    q, k, v = np.split(packed, [packed.shape[1] - 4, packed.shape[1] - 2], axis=1)
    q_scale, k_scale = (wide(scale) + adds_one for scale in scales)
    k = normalized(k, k_scale, 0.3).astype(k.dtype) if "k" in norms else k
    q = normalized(q, q_scale if "k" in norms else None, 1e-6).astype(q.dtype) if "q" in norms else q
    return *(rotated(heads, angles[positions], is_neox, inverse=inverse)[0] for heads in (q, k)), v


PREFILL_CASES = [
    pytest.param(("bfloat16", 256, 19, 2), {"norms": "qk", "adds_one": True}, marks=smoke),
    pytest.param(("float16", 80, 5, 7, 32), {"norms": "qk", "inverse": True}, marks=smoke),
    (("bfloat16", 64, 33, 17), {"norms": "q"}),
    (("float16", 96, 1, 1, 48), {"norms": "k", "is_neox": False}),
    (("float16", 16, 7), {"norms": "qk"}),
    # The GPU runs these apart.
    (("float16", 40, 3), {"norms": "qk"}),
    (("float32", 64, 3), {"norms": "qk"}),
]


@pytest.mark.parametrize(("shape", "options"), PREFILL_CASES)
def test_head_norms_and_rotary(implementation, normal, rng, shape, options):
    arguments = prefill_arguments(normal, rng, *shape)
    fused, plain = both_ways(lambda given: rotate(**given, **options)[:2], arguments)
    assert_close_to_plain(fused, plain, implementation)
    jax.tree.map(assert_near, fused, exact_heads(**arguments, **options)[:2])


@pytest.mark.parametrize(("shape", "options"), [*PREFILL_CASES, (("bfloat16", 128, 130), {})])
def test_head_norms_rotary_and_cache_write(implementation, normal, rng, shape, options):
    def function(given, caches, slots):
        q, k, v = rotate(**given, **options)
        return q, *ops.reshape_and_cache_flash(k, v, *caches, slots)

    dtype, size, tokens = shape[:3]
    arguments, slots = prefill_arguments(normal, rng, *shape), rng.permutation(144)[:tokens].astype(np.int32)
    caches = [normal(dtype, 9, 16, 2, size) for _ in "kv"]
    fused, plain = both_ways(function, arguments, caches, slots)
    assert_close_to_plain(fused, plain, implementation)
    q, k, v = exact_heads(**arguments, **options)
    keys, values = (cache.reshape(-1, 2, size) for cache in (wide(caches[0]), caches[1].copy()))
    keys[slots], values[slots] = k, v
    assert_near(fused[0], q)
    assert_near(fused[1], keys.reshape(caches[0].shape))
    assert_same_bits(fused[2], values.reshape(caches[1].shape))


@pytest.mark.arbitrary_indices
@pytest.mark.parametrize(
    ("cache_dtype", "layer"),
    [pytest.param("float8_e4m3fn", 1, marks=smoke), ("float8_e5m2", 0), ("float16", 1), ("float16", 2)],
)
def test_a_folded_cache_write_with_scales_layers_and_bad_indices(
    implementation, normal, rng, cache_dtype, layer
):
    def function(given, caches, slots, layer):
        q, k, v = rotate(**given)
        name = {"float8_e4m3fn": "fp8_e4m3", "float8_e5m2": "fp8_e5m2"}.get(cache_dtype, "auto")
        scales = [] if name == "auto" else [np.float32([0.5, 3]), np.float32([0.25, 2])]
        return q, *ops.reshape_and_cache_flash(k, v, *caches, slots, name, *scales, layer=layer)

    arguments = prefill_arguments(normal, rng, "float16", 72, 8, rotary_dim=32)
    # Quarter turns, so that the rotation is exact however its products are rounded.
    turns = rng.integers(4, size=(50, 16)) * np.pi / 2
    arguments["angles"] = np.hstack([np.cos(turns), np.sin(turns)]).round().astype(np.float32)
    arguments["positions"][[2, 3]] = -1, 50
    slots = np.int32([5, -1, 32, -(2**31), 31, 2**31 - 1, 0])  # The last token has none.
    caches = [normal(cache_dtype, 2, 2, 16, 2, 72) for _ in "kv"]
    fused, plain = both_ways(function, arguments, caches, slots, np.int32(layer))
    assert np.isnan(fused[0]).mean((1, 2)).tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    for actual, expected in zip(fused, plain, strict=True):
        np.testing.assert_array_equal(wide(actual), wide(expected))
    for cache, old in zip(fused[1:], caches, strict=True):
        changed = np.flatnonzero((wide(cache) != wide(old)).any((-2, -1))).tolist()
        assert changed == ([32 * layer + slot for slot in (0, 5, 31)] if layer < 2 else [])


def kernels_of(function, *arguments):
    """The operators that are offered as each kernel, once the results are known to be the plain ones."""
    lowered = jax.jit(ops.fuse(function)).lower(*arguments)
    fused, plain = jax.device_get((lowered.compile()(*arguments), jax.jit(function)(*arguments)))
    jax.tree.map(lambda actual, expected: assert_near(actual, wide(expected)), fused, plain)
    (run,) = runs_of(lowered)
    return "".join(step.operator + ("+" if step.folds else " ") for step in run).split()


def test_steps_between_a_fold_s_are_moved_aside(implementation, normal):
    def function(x, other, weight):
        x = ops.rms_norm(x, None)
        follows, is_free = ops.gelu_and_mul(x), ops.gelu_tanh_and_mul(other)
        y = ops.gemm(x, weight, is_free, trans_b=True)
        return follows, ops.rms_norm(follows, None), ops.silu_and_mul(y)

    arguments = normal("float16", 1, 64), normal("float16", 1, 64), normal("float16", 32, 64)
    assert kernels_of(function, *arguments) == [
        "gelu_tanh_and_mul",
        "rms_norm+gemm+silu_and_mul",
        "gelu_and_mul",
        "rms_norm",
    ]


def test_a_step_that_a_fold_would_surround_prevents_it(implementation, normal):
    def function(x, weight):
        x = ops.rms_norm(x, None)
        return ops.gemm(x, weight, ops.silu_and_mul(x), trans_b=True)

    arguments = normal("float16", 1, 64), normal("float16", 32, 64)
    assert kernels_of(function, *arguments) == ["rms_norm", "silu_and_mul", "gemm"]


def test_a_value_that_another_step_reads_is_not_folded_away(implementation, normal):
    def function(x, weight):
        branch = ops.rms_norm(x, None)
        y = ops.gemm(ops.fused_add_rms_norm(branch, x, None)[0], weight, trans_b=True)
        return ops.silu_and_mul(branch), ops.silu_and_mul(y), y

    arguments = normal("float16", 1, 64), normal("float16", 32, 64)
    assert kernels_of(function, *arguments)[:2] == ["rms_norm", "fused_add_rms_norm+gemm"]


def test_a_write_in_place_stays_after_the_reads_of_what_it_overwrites(implementation, normal):
    def function(caches, k, weight):
        x = ops.rms_norm(caches[0][0, :1, 0], None)
        caches = ops.reshape_and_cache_flash(k, k, *caches, np.int32([0]))
        return ops.gemm(x, weight, trans_b=True), caches

    arguments = [normal("float16", 2, 4, 1, 64) for _ in "kv"], normal("float16", 1, 1, 64)
    kernels = kernels_of(function, *arguments, normal("float16", 32, 64))
    assert kernels == ["rms_norm+gemm", "reshape_and_cache_flash"]


def test_a_write_over_what_the_first_norm_reads(implementation, normal):
    def function(x, other):
        residual = ops.silu_and_mul(other)
        return ops.fused_add_rms_norm(ops.rms_norm(x, residual[0]), residual, None)

    arguments = normal("float16", 900, 264), normal("float16", 900, 528)
    assert kernels_of(function, *arguments) == ["silu_and_mul", "rms_norm+fused_add_rms_norm"]


def test_head_norms_are_found_across_the_projections(implementation, normal):
    def function(x, weights, angles, caches):
        def heads(index):
            return ops.gemm(x, weights[index], trans_b=True).reshape(1, 1, 1, 64)

        q, k = ops.rms_norm(heads(0), None), ops.rms_norm(heads(1), None)
        q, k = ops.rotary_embedding(np.int32([[1]]), q, k, 64, angles, True)
        return ops.flash_attn_with_kvcache(q, *caches, k, heads(2), cache_seqlens=np.int32([3]))

    weights, caches = (
        [normal("float16", 64, 8) for _ in "qkv"],
        [normal("float16", 1, 16, 1, 64) for _ in "kv"],
    )
    kernels = kernels_of(function, normal("float16", 1, 8), weights, normal("float32", 2, 64), caches)
    assert kernels == ["gemm"] * 3 + ["rms_norm+rms_norm+rotary_embedding+flash_attn_with_kvcache"]


@pytest.mark.parametrize("length", [1, 7, pytest.param(9001, marks=smoke), 128_256])
def test_argmax_and_its_log_probability(implementation, normal, length):
    logits = 4 * normal("float32", 7, length)
    logits[1, 1:], logits[2], logits[3, -1], logits[4, length // 2] = -np.inf, -np.inf, np.inf, np.nan
    logits[5] -= 1e4
    function = ops.fuse(lambda x: (ops.argmax(x, -1), jax.nn.log_softmax(x).max(-1)))
    indices, logprobs = jax.device_get(function(jnp.asarray(logits)))
    with np.errstate(invalid="ignore"):
        expected = -np.log(np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True)).sum(-1))
    np.testing.assert_array_equal(indices, logits.argmax(-1))
    np.testing.assert_allclose(logprobs, expected, atol=2e-6, rtol=2e-6)
