"""`jvp` and `grad`, against central differences of float64 NumPy formulas."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import CALLS

import infiniops_jax as ops
from support import assert_same_bits
from support.experts import grouped_product, mixture, top_k_softmax
from support.hlo import kernel_calls
from support.references import GATES, gated
from support.sampling import log_softmax

# Tangents come from the definitions, whichever provider makes the results.
native = pytest.mark.providers("cpu", "cuda")

STEP = 1e-5  # In float64, a central difference is then right to about 1e-9.
TOLERANCE = 1e-5  # Of the largest value: some hundred units in float32's last place, for chains of sums.
IDS, POSITIONS = np.int32([[3, 1, 3], [0, 3, 1]]), np.int32([2, 0, 2])
ENDS = np.int32([2, 2, 29, 31])  # The third group has several tiles.


def norm(x, weight):
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * weight


def rotated(x, table):
    cos, sin = np.split(table[POSITIONS, None], 2, -1)
    z = (x[..., :2] + 1j * x[..., 2:4]) * (cos + 1j * sin)
    return np.concatenate([z.real, z.imag, x[..., 4:]], -1)


def routed_experts(x, w1, w2, logits, **options):
    slots = ops.topk_softmax(logits, 2, True, **options)
    return ops.fused_experts(x, w1, w2, *slots, "gelu_tanh", layer=1, **options)


# The shapes of the operands, the call and its formula.
FUNCTIONS = {
    "rms_norm": ([(2, 3, 8), (8,)], ops.rms_norm, lambda x, w: [norm(x, w)]),
    "fused_add_rms_norm": (
        [(3, 8), (3, 8), (8,)],
        ops.fused_add_rms_norm,
        lambda x, r, w: [norm(x + r, w), x + r],
    ),
    "silu_and_mul": ([(3, 8)], ops.silu_and_mul, lambda x: [x[:, :4] / (1 + np.exp(-x[:, :4])) * x[:, 4:]]),
    "gelu_and_mul": ([(3, 8)], ops.gelu_and_mul, lambda x: [gated(x, "gelu_and_mul")]),
    "gelu_tanh_and_mul": ([(3, 8)], ops.gelu_tanh_and_mul, lambda x: [gated(x, "gelu_tanh_and_mul")]),
    "linear": (
        [(2, 3, 8), (2, 5, 8), (5,)],
        partial(ops.gemm, alpha=2.0, beta=0.5, trans_b=True, layer=1),
        lambda a, b, c: [2 * a @ b[1].T + c / 2],
    ),
    "batched_gemm": ([(2, 4, 3), (2, 4, 5)], partial(ops.gemm, trans_a=True), lambda a, b: [a.mT @ b]),
    "rotary_embedding": (
        [(3, 2, 6), (3, 1, 6), (4, 4)],
        lambda q, k, table, **options: ops.rotary_embedding(POSITIONS, q, k, 6, table, True, **options),
        lambda q, k, table: [rotated(q, table), rotated(k, table)],
    ),
    "embedding": ([(5, 4)], partial(ops.embedding, IDS, sparse=True), lambda weight: [weight[IDS]]),
    "copy": ([(4,), (3, 4)], ops.copy, lambda src, out: [src + 0 * out]),
    "topk_softmax": (
        [(3, 5)],
        lambda x, **options: ops.topk_softmax(x, 2, **options)[0],
        lambda x: top_k_softmax(x, 2)[:1],
    ),
    "fused_experts": (
        [(20, 6), (2, 5, 8, 6), (2, 5, 6, 4), (20, 5)],
        routed_experts,
        lambda x, w1, w2, logits: mixture(x, w1[1], w2[1], *top_k_softmax(logits, 2, True), "gelu_tanh")[:1],
    ),
    "grouped_mm": (
        [(32, 3), (4, 3, 5)],
        partial(ops.grouped_mm, offs=ENDS),
        lambda a, b: [grouped_product(a, b, ENDS)[0]],
    ),
}


def difference(formula, points, directions):
    def at(step):
        return formula(
            *(
                x.astype(np.float64) + step * dx.astype(np.float64)
                for x, dx in zip(points, directions, strict=True)
            )
        )

    return [(ahead - behind) / (2 * STEP) for ahead, behind in zip(at(STEP), at(-STEP), strict=True)]


def assert_close(actual, exact):
    np.testing.assert_allclose(actual, exact, rtol=0, atol=TOLERANCE * np.max(abs(exact)), equal_nan=False)


def check_derivatives(function, formula, points, normal):
    """Forward in a random direction, and backward through `<grad, direction> = <cotangent, tangent>`."""
    directions = [normal("float32", *x.shape) for x in points]
    exact = difference(formula, points, directions)
    cotangents = [normal("float32", *tangent.shape) for tangent in exact]

    @jax.jit
    def both(points, directions, cotangents):
        return jax.jvp(function, points, directions)[1], jax.vjp(function, *points)[1](cotangents)

    tangents, gradients = jax.device_get(both(points, directions, cotangents))
    for tangent, wanted in zip(tangents, exact, strict=True):
        assert_close(tangent, wanted)
    terms = np.concatenate([(x * y).ravel() for x, y in zip(cotangents, exact, strict=True)])
    found = sum(np.vdot(x.astype(np.float64), y) for x, y in zip(gradients, directions, strict=True))
    assert abs(found - terms.sum()) <= TOLERANCE * np.linalg.norm(terms)
    return gradients


@native
@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_match_the_formula(implementation, normal, name):
    shapes, operator, formula = FUNCTIONS[name]
    if implementation == "cuda" and name in ("fused_experts", "grouped_mm"):
        implementation = "xla"  # Which is what runs float32 on a GPU.
    points = [normal("float32", *shape) for shape in shapes]
    check_derivatives(
        lambda *x: jax.tree.leaves(operator(*x, implementation=implementation)), formula, points, normal
    )


@native
@pytest.mark.smoke
def test_derivatives_pass_through_vmap_and_views(implementation, normal):
    def member(x, residual, weight):
        both = jax.new_ref(jnp.stack([x, residual]))
        ops.fused_add_rms_norm(both.at[0], both.at[1], weight, implementation=implementation)
        return [both[0], both[1]]

    shapes, _, formula = FUNCTIONS["fused_add_rms_norm"]
    check_derivatives(
        jax.vmap(member, (0, 0, None)), formula, [normal("float32", *shape) for shape in shapes], normal
    )


@native
def test_second_derivatives(implementation, normal):
    def exact_gradient(x):
        gate, up = x[:4], x[4:]
        sigmoid = 1 / (1 + np.exp(-gate))
        return [np.concatenate([up * sigmoid * (1 + gate * (1 - sigmoid)), gate * sigmoid])]

    gradient = jax.grad(lambda x: ops.silu_and_mul(x, implementation=implementation).sum())
    check_derivatives(lambda x: [gradient(x)], exact_gradient, [normal("float32", 8)], normal)


@native
def test_second_derivatives_of_a_grouped_product(implementation, normal):
    def exact_gradients(a, b):
        y, groups = grouped_product(a, b, ENDS)[0], map(slice, [0, *ENDS], ENDS)
        return [grouped_product(y, b.mT, ENDS)[0], np.stack([a[rows].T @ y[rows] for rows in groups])]

    def loss(a, b):
        return jnp.square(ops.grouped_mm(a, b, offs=ENDS, implementation="xla")).sum() / 2

    points = [normal("float32", 32, 3), normal("float32", 4, 3, 5)]
    check_derivatives(lambda *x: list(jax.grad(loss, (0, 1))(*x)), exact_gradients, points, normal)


@native
@pytest.mark.parametrize("name", GATES)
def test_a_gate_s_derivative_is_finite_in_the_tails(implementation, name):
    gradient = jax.grad(lambda x: getattr(ops, name)(x, implementation=implementation).sum())
    assert jax.jit(gradient)(np.float32([-1e30, -200, 200, 1e30, 3, 3, 3, 3]))[:4].tolist() == [0, 0, 3, 3]


@native
def test_a_float32_norm_weight_has_a_float32_gradient(implementation, normal):
    x = normal("bfloat16", 3, 8)
    gradient = jax.grad(lambda w: ops.rms_norm(x, w, implementation=implementation).sum(dtype="float32"))
    assert_close(jax.jit(gradient)(normal("float32", 8)), norm(x.astype(np.float64), 1).sum(0))


@native
def test_the_result_still_comes_from_the_kernel(implementation, normal):
    def loss(x):
        return ops.rms_norm(x, None, implementation=implementation).sum()

    assert kernel_calls(jax.jit(jax.value_and_grad(loss)).lower(normal("bfloat16", 2, 8))) == (1, False)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"padding_idx": -2}, [1, 2, 0, 0, 0]),
        ({"scale_grad_by_freq": True}, [1, 1, 0, 1, 0]),
        ({"max_norm": 0.1, "padding_idx": 0}, [0, 2, 0, 3, 0]),
    ],
    ids=str,
)
@native
def test_embeddings_gradient_options(implementation, normal, options, expected):
    def loss(weight):
        return jax.tree.leaves(ops.embedding(IDS, weight, **options, implementation=implementation))[0].sum()

    assert_close(jax.jit(jax.grad(loss))(normal("float32", 5, 4)), np.tile(expected, (4, 1)).T)


@native
def test_each_member_of_a_vmap_counts_its_own_ids(implementation, normal):
    lookup = partial(ops.embedding, scale_grad_by_freq=True, implementation=implementation)
    gradient = jax.grad(lambda weight: jax.vmap(lookup, (0, None))(IDS, weight).sum())
    assert_close(jax.jit(gradient)(normal("float32", 5, 1))[:, 0], np.array([1, 2, 0, 2, 0]))


@native
def test_a_rows_gradient_is_summed_in_float32_and_a_bad_id_has_none(implementation):
    def loss(weight, ids):
        return ops.embedding(ids, weight, implementation=implementation).sum()

    gradient = jax.jit(jax.grad(loss))(jnp.ones((2, 1), "bfloat16"), np.int32([0] * 1024 + [-1, 2]))
    assert gradient.tolist() == [[1024], [0]]  # Counting in bfloat16 stops at 256.


def test_argmax_has_no_tangent(implementation):
    gradient = jax.grad(lambda x: x[ops.argmax(x, implementation=implementation)] ** 2)
    assert jax.jit(gradient)(jnp.array([1.0, 3.0, 2.0])).tolist() == [0, 6, 0]


@native
def test_samples_logprob_has_the_gradient_of_log_softmax(implementation, normal):
    def logprob(logits, temperature):
        options = {"temperature": temperature, "top_p": 0.9, "implementation": implementation}
        return ops.sample(logits, jax.random.key(1), **options)[::-1]

    logits = normal("float32", 30)
    (of_logits, of_temperature), token = jax.jit(jax.grad(logprob, (0, 1), has_aux=True))(logits, 2.0)
    assert_close(of_logits, np.eye(30)[token] - np.exp(log_softmax(logits)))
    assert of_temperature == 0


@pytest.mark.parametrize("asked", [None, "cpu", "cuda"])
def test_decoding_points_to_the_xla_provider(rng, asked):
    call = CALLS["dense_decode"]
    operands = call.draw(rng)
    gradient = jax.grad(lambda q: call.on(asked)(operands | {"q": q})[0].sum())
    with pytest.raises(ValueError, match=r'flash_attn_with_kvcache: .*`q`\. Pass `implementation="xla"`'):
        jax.eval_shape(gradient, operands["q"])


def causal_attention(q, k, v):
    """One sequence with one KV head. A row that sees no key gives zeros."""
    weights = np.exp(np.einsum("qhd,kd->hqk", q, k[:, 0]) / 2) * np.tri(len(q), len(k), len(k) - len(q))
    return np.einsum("hqk,kd->qhd", weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300), v[:, 0])


@pytest.mark.providers("xla")
def test_decode_gradients_ignore_unused_slots_and_padding_rows(implementation, normal):
    table, lengths = np.int32([[2, 0, -1], [9, 9, 9]]), np.int32([2, -1])

    def function(q, k_cache, v_cache, k, v):
        options = {"cache_seqlens": lengths, "block_table": table, "causal": True}
        return [
            ops.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, **options, implementation=implementation)[
                0
            ]
        ]

    def formula(q, k_cache, v_cache, k, v):
        out = causal_attention(q[0], np.concatenate([k_cache[2], k[0]]), np.concatenate([v_cache[2], v[0]]))
        return [np.stack([out, np.zeros_like(out)])]

    points = [
        normal("float32", *shape, 4) for shape in [(2, 4, 2), (3, 2, 1), (3, 2, 1), (2, 1, 1), (2, 1, 1)]
    ]
    points[0][1] = points[1][:2] = points[2][:2] = points[3][1] = points[4][1] = np.nan
    gradients = check_derivatives(function, formula, points, normal)
    assert not gradients[1][:2].any()


@pytest.mark.providers("xla")
def test_gradients_follow_a_tree_mask(implementation, normal):
    tree = np.array([[1, 0, 1], [0, 0, 0], [1, 1, 0]], bool)

    def function(q, k, v):
        return [ops.flash_attn_with_kvcache(q, k, v, tree_mask=tree, implementation=implementation)]

    def formula(q, k, v):
        weights = np.exp(np.einsum("qhd,kd->hqk", q[0], k[0, :, 0]) / 2) * np.hstack([np.ones((3, 2)), tree])
        return [np.einsum("hqk,kd->qhd", weights / weights.sum(-1, keepdims=True), v[0, :, 0])[None]]

    points = [normal("float32", 1, *shape, 4) for shape in [(3, 2), (5, 1), (5, 1)]]
    check_derivatives(function, formula, points, normal)


@pytest.mark.providers("xla")
def test_prefill_gradients_ignore_padding_and_empty_sequences(implementation, normal):
    bounds = np.int32([0, 3, 4, 4, 6]), np.int32([0, 2, 2, 3, 6])

    def function(q, k, v):
        return [
            ops.flash_attn_varlen_func(q, k, v, *bounds, 3, 3, causal=True, implementation=implementation)
        ]

    def formula(q, k, v):
        out = np.zeros_like(q)
        out[:3], out[4:6] = causal_attention(q[:3], k[:2], v[:2]), causal_attention(q[4:6], k[3:6], v[3:6])
        return [out]

    q, k, v = normal("float32", 8, 2, 4), normal("float32", 8, 1, 4), normal("float32", 8, 1, 4)
    q[6:] = k[6:] = v[6:] = k[2] = v[2] = np.nan
    assert_same_bits(check_derivatives(function, formula, [q, k, v], normal)[1][6:], np.zeros_like(k[6:]))


@pytest.mark.providers("xla")
def test_attention_s_definition_has_second_derivatives_and_those_of_the_slopes(implementation, normal):
    (k, v), distances = normal("float32", 2, 4, 1, 4), abs(np.arange(1, 4)[:, None] - range(4))

    def total(q, slopes):
        options = {"alibi_slopes": slopes, "implementation": implementation}
        return ops.flash_attn_func(q[None], k[None], v[None], **options).sum()

    def exact_gradients(q, slopes):
        weights = np.exp(np.einsum("qhd,kd->hqk", q, k[:, 0]) / 2 - slopes[:, None, None] * distances)
        weights /= weights.sum(-1, keepdims=True)
        sums = v[:, 0].sum(-1, np.float64)
        of_scores = weights * (sums - (weights @ sums)[..., None])
        return [np.einsum("hqk,kd->qhd", of_scores, k[:, 0]) / 2, -(of_scores * distances).sum((1, 2))]

    points = [normal("float32", 3, 2, 4), normal("float32", 2)]
    check_derivatives(lambda *x: list(jax.grad(total, (0, 1))(*x)), exact_gradients, points, normal)
