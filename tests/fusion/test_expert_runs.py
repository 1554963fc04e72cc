"""The operators for mixtures of experts under `fuse`."""

import jax
import numpy as np
import pytest

import infiniops_jax as ops
from support import assert_rounded, assert_same_bits
from support.experts import assert_grouped, assert_mixed, assert_routed, expert_weights
from support.hlo import custom_calls, runs_of
from support.references import normalized, product, wide

pytestmark = pytest.mark.providers("cpu", "cuda")


def sparse_layer(x, residual, router, w1, w2, topk, renormalize):
    x, residual = ops.fused_add_rms_norm(x, residual, None)
    logits = ops.gemm(x, router, trans_b=True)
    slots = ops.topk_softmax(logits, topk, renormalize)
    mixed = ops.fused_experts(x, w1, w2, *slots, layer=1)
    return x, residual, logits, slots, mixed, ops.fused_add_rms_norm(mixed, residual, None)


@pytest.mark.parametrize(
    ("dtype", "tokens", "experts", "topk", "renormalize", "format"),
    [
        pytest.param("bfloat16", 1, 128, 8, True, None, marks=pytest.mark.smoke),
        pytest.param("float16", 3, 300, 2, False, None, marks=pytest.mark.smoke),
        ("float16", 1, 8, 2, False, "int4"),
        ("bfloat16", 32, 60, 8, True, None),
        ("float16", 64, 8, 1, False, None),
        ("bfloat16", 200, 8, 2, True, "fp8"),
    ],
    ids=str,
)
def test_a_layer_is_one_custom_call(
    implementation, on_hopper, rng, normal, dtype, tokens, experts, topk, renormalize, format
):
    x, residual, router = normal(dtype, tokens, 96), normal(dtype, tokens, 96), normal(dtype, experts, 96) / 8
    given = exact = expert_weights(rng, dtype, experts, 96, 32, 2)
    if format:
        given = [ops.quantize(each, format) for each in given]
        exact = [np.asarray(each.dequantize()) for each in given]
    arguments = x, residual, router.astype(dtype), *given

    def layer(*arguments):
        return sparse_layer(*arguments, topk, renormalize)

    compiled = jax.jit(ops.fuse(layer)).lower(*arguments).compile()
    if tokens <= 64 or on_hopper or implementation == "cpu":  # Elsewhere the router is XLA's dot.
        assert custom_calls(compiled) == {f"infiniops_{implementation}_run": 1}
        assert "copy" not in [step.operator for step in runs_of(compiled)[0]]
    normed, total, logits, slots, mixed, last = jax.device_get(compiled(*arguments))
    exact_logits, terms = product(normed, arguments[2].T)
    assert_rounded(logits, exact_logits, dtype, terms)
    assert_routed(slots, logits, topk, renormalize)
    rounds = [implementation == "cuda" and format] * 2
    assert_mixed(mixed, normed, exact[0][1], exact[1][1], *slots, rounds_weights=rounds)
    assert_same_bits(last[1], (wide(mixed) + wide(total)).astype(dtype))
    assert_rounded(last[0], normalized(last[1], None, 1e-6), dtype)

    # A fold may leave out the values that nothing else reads.
    alone = jax.jit(ops.fuse(lambda *arguments: layer(*arguments)[-1]))(*arguments)
    for found, wanted in zip(jax.device_get(alone), last, strict=True):
        assert_same_bits(found, wanted)


@pytest.mark.parametrize("tokens", [3, 200])
def test_every_operand_may_be_a_slice(implementation, rng, normal, tokens):
    def function(rows, w1, w2, weights, ids, offs):
        x, w1, w2 = rows[:, 8:72], w1[1:, :48, :64], w2[:4, 8:, :24]
        return (
            ops.topk_softmax(rows[:, 3:14], 2),
            ops.fused_experts(x, w1, w2, weights[:, 1:], ids[:, :2]),
            ops.grouped_mm(x, w1, offs=offs[1:], trans_b=True),
            ops.grouped_mm(x, w2, offs=offs[1:]),
        )

    rows, (w1, w2) = normal("float16", tokens, 80), expert_weights(rng, "float16", 5, 72, 32)
    weights, ids = normal("float32", tokens, 3), rng.integers(-1, 4, size=(tokens, 3), dtype=np.int32)
    offs = np.sort(rng.integers(tokens + 1, size=5, dtype=np.int32))
    lowered = jax.jit(ops.fuse(function)).lower(rows, w1, w2, weights, ids, offs)
    assert len(runs_of(lowered)) == 1
    slots, mixed, up, down = jax.device_get(lowered.compile()(rows, w1, w2, weights, ids, offs))
    x, w1, w2 = rows[:, 8:72], w1[1:, :48, :64], w2[:4, 8:, :24]
    assert_routed(slots, rows[:, 3:14], 2)
    assert_mixed(mixed, x, w1, w2, weights[:, 1:], ids[:, :2])
    assert_grouped(up, x, w1, offs[1:], trans_b=True)
    assert_grouped(down, x, w2, offs[1:])


def test_a_slice_of_quantised_experts_with_gaps_in_its_octets_is_copied(implementation, rng, normal):
    def function(x, w1, w2, weights, ids):
        every_other_group = jax.tree.map(lambda leaf: jax.lax.slice_in_dim(leaf, 0, 4, 2, axis=2), w2)
        return ops.fused_experts(ops.copy(x, x), w1, every_other_group, weights, ids)

    x, w1 = normal("float16", 2, 32), expert_weights(rng, "float16", 2, 32, 64)[0]
    w2 = ops.quantize(normal("float16", 2, 32, 128), "int4", group_size=32)
    slots = normal("float32", 2, 1), np.int32([[1], [0]])
    exact = np.asarray(w2.dequantize())[..., np.r_[:32, 64:96]]
    out = jax.jit(ops.fuse(function))(x, w1, w2, *slots)
    assert_mixed(out, x, w1, exact, *slots, rounds_weights=(False, implementation == "cuda"))
