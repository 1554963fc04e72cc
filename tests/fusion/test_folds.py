"""Each fold against the same operators run apart, which their own tests hold to the references."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from support import assert_close_to_plain, assert_same_bits
from support.hlo import runs_of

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
        ("float16", 64, 1024, 5000),
    ],
)
def test_norm_gemm_and_gate(implementation, normal, dtype, rows, k, half, trans_b):
    def function(x, residual, scale, weight, bias):
        x, residual = ops.fused_add_rms_norm(x, residual, scale, 0.1)
        return ops.silu_and_mul(ops.gemm(x, weight, bias, k**-0.5, trans_b=trans_b)), x, residual

    weight = normal(dtype, 2 * half, k) if trans_b else normal(dtype, k, 2 * half)
    arguments = normal(dtype, rows, k), normal(dtype, rows, k), normal(dtype, k), weight
    fused, plain = both_ways(function, *arguments, normal(dtype, 2 * half))
    assert_close_to_plain(fused, plain, implementation)
    assert_same_bits(fused[2], plain[2])


def test_a_norm_into_a_wide_gemm(implementation, normal):
    arguments = normal("float16", 2, 328), normal("float16", 328, 26_008) / 16
    assert_close_to_plain(
        *both_ways(lambda x, w: ops.gemm(ops.rms_norm(x, None), w), *arguments), implementation
    )


@pytest.mark.parametrize("gate", [ops.silu_and_mul, ops.gelu_and_mul, ops.gelu_tanh_and_mul])
@pytest.mark.parametrize("rows", [pytest.param(1, marks=smoke), 2, 40])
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


def attend(packed, scales, positions, angles, caches, norms="", is_neox=True, inverse=False, **layout):
    q, k, v = jnp.split(packed, [packed.shape[2] - 4, packed.shape[2] - 2], axis=2)
    k = ops.rms_norm(k, scales[1], 0.3) if "k" in norms else k
    q = ops.rms_norm(q, scales[0] if "k" in norms else None) if "q" in norms else q
    q, k = ops.rotary_embedding(positions, q, k, q.shape[-1], angles, is_neox, inverse=inverse)
    return ops.flash_attn_with_kvcache(q, *caches, k, v, causal=True, **layout)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        pytest.param(("bfloat16", 128, [160]), {"norms": "qk"}, marks=smoke),
        pytest.param(("float16", 64, [0, -1, 300, 31]), {}, marks=smoke),
        (("float16", 80, [5, 127], 2, 7, 32), {"norms": "qk", "inverse": True}),
        (("float16", 256, [70, 15], 4, 1), {"norms": "q", "is_neox": False}),
        (("bfloat16", 96, [2000], 1, 16, 48), {"norms": "k", "is_neox": False}),
        (("bfloat16", 64, list(range(0, 350, 5))), {"norms": "qk"}),
        (("float16", 128, [9, 200], 1, 4, None, "float8_e4m3fn"), {}),
        # The GPU runs these apart.
        (("float16", 64, [40], 9), {"norms": "qk"}),
        (("float16", 40, [40]), {"norms": "qk"}),
    ],
)
def test_head_norms_rotary_and_attention(implementation, normal, rng, shape, options):
    fused, plain = both_ways(
        lambda given: attend(**given, **options), attention_arguments(normal, rng, *shape)
    )
    assert_close_to_plain(fused, plain, implementation)
    assert_same_bits(fused[2], plain[2])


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
