"""What the policies of `jax.checkpoint` keep of the operators, and what the backward pass then runs again."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import checkpoint_policies as policies

import infiniops_jax as ops
from support.hlo import kernel_calls

pytestmark = pytest.mark.providers("cpu", "cuda")
# On a GPU, products in float32 are no kernel calls that could be counted.
on_cpu = pytest.mark.providers("cpu")

DOTS, UNBATCHED_DOTS = policies.dots_saveable, policies.dots_with_no_batch_dims_saveable
ROWS, K, N = 6, 32, 8
# Each has the shapes of `x` and `w`, our product, and the same in `jax.numpy`.
PRODUCTS = {
    "linear": ((2, ROWS, K), (K, N), ops.gemm, jnp.matmul),
    "transposed": ((K, ROWS), (N, K), partial(ops.gemm, trans_a=True, trans_b=True), lambda x, w: x.T @ w.T),
    "layer": ((ROWS, K), (3, K, N), partial(ops.gemm, layer=1), lambda x, w: x @ w[1]),
    "batched": ((2, ROWS, K), (2, K, N), ops.gemm, jnp.matmul),
    "grouped": (
        (ROWS, K),
        (2, K, N),
        partial(ops.grouped_mm, offs=np.array([0, ROWS])),
        lambda x, w: x @ w[1],
    ),
}


def kept(function, *arguments):
    """The types of what `vjp` keeps, but for scalars and for arrays of an argument's shape."""
    shapes = {(), *(leaf.shape for leaf in jax.tree.leaves(arguments))}
    pullback = jax.make_jaxpr(lambda *arguments: jax.vjp(function, *arguments)[1])(*arguments)
    return [each for each in pullback.out_avals if each.shape not in shapes and each.dtype.kind == "f"]


def backward_calls(function, *arguments):
    """How many kernel calls the backward pass alone makes."""
    out, pullback = jax.eval_shape(partial(jax.vjp, function), *arguments)
    return kernel_calls(jax.jit(lambda pullback, out: pullback(out)).lower(pullback, out))[0]


def gradients(function, *arguments):
    return jax.jit(jax.grad(lambda arguments: function(*arguments).astype("float32").sum()))(arguments)


def sine_of(product, policy):
    """The derivative of a sine needs its operand."""
    return jax.checkpoint(lambda *operands: jnp.sin(product(*operands)), policy=policy)


@on_cpu
@pytest.mark.parametrize("policy", [None, DOTS, UNBATCHED_DOTS], ids=["nothing", "dots", "unbatched dots"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_kept_if_jax_s_own_would_be(implementation, normal, name, policy):
    x_shape, w_shape, ours, plain = PRODUCTS[name]
    operands = normal("float32", *x_shape), normal("float32", *w_shape) / 8
    is_kept = policy is DOTS or (policy is UNBATCHED_DOTS and name != "batched")
    ours, plain = sine_of(ours, policy), sine_of(plain, policy)
    assert kept(ours, *operands) == kept(plain, *operands)
    assert (len(kept(ours, *operands)), backward_calls(ours, *operands)) == (is_kept, not is_kept)


@on_cpu
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_policy_is_shown_a_dot_of_the_same_shapes(implementation, normal, name):
    x_shape, w_shape, ours, plain = PRODUCTS[name]
    operands, shown = (normal("float32", *x_shape), normal("float32", *w_shape) / 8), []

    def policy(primitive, *types, **params):
        if primitive is jax.lax.dot_general_p:
            shown.append(jax.eval_shape(partial(primitive.bind, **params), *types).shape)
        return primitive is jax.lax.dot_general_p

    found = gradients(sine_of(ours, policy), *operands)
    assert set(shown) == {plain(*operands).shape}
    with jax.default_matmul_precision("highest"):
        expected = gradients(lambda x, w: jnp.sin(plain(x, w)), *operands)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), found, expected)


@pytest.mark.parametrize("policy", [None, DOTS, UNBATCHED_DOTS], ids=["nothing", "dots", "unbatched dots"])
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_of_a_quantised_product_only_the_result_is_kept(implementation, normal, format, policy):
    weight = jax.eval_shape(partial(ops.quantize, format=format), normal("float16", 16, 128))
    x = normal("float16", ROWS, 128)
    function = sine_of(partial(ops.gemm, trans_b=True), policy)

    def of_x(x, weight):
        return function(x, jax.lax.stop_gradient(weight))

    assert [each.shape for each in kept(of_x, x, weight)] == [(ROWS, 16)] * bool(policy)
    assert backward_calls(of_x, x, weight) == (not policy)


def mlp(x, w):
    return x + ops.gemm(ops.silu_and_mul(ops.gemm(ops.rms_norm(x, None), w)), w[:, :K])


def in_scan(layer):
    return lambda x, w: jax.lax.scan(lambda x, _: (layer(x, w), None), x, length=3)[0]


def on_shards(layer):
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P("rows"))


WRAPPERS = {
    "jit": jax.jit,
    "fuse": lambda layer: jax.jit(ops.fuse(layer)),
    "vmap": partial(jax.vmap, in_axes=(0, None)),
    "scan": in_scan,
    "shard_map": on_shards,
}


@on_cpu
@pytest.mark.parametrize("wrapper", ["jit", "shard_map"])
def test_a_product_can_be_offloaded(implementation, normal, wrapper):
    policy = policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    operands = normal("float32", ROWS, K), normal("float32", K, N) / 8
    ours, plain = (WRAPPERS[wrapper](sine_of(product, policy)) for product in (ops.gemm, jnp.matmul))
    assert [each.memory_space for each in kept(ours, *operands)] == [jax.memory.Space.Host]
    with jax.default_matmul_precision("highest"):
        expected = gradients(plain, *operands)
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), gradients(ours, *operands), expected)


@on_cpu
def test_a_policy_may_name_the_operator_s_own_primitive(implementation, normal):
    function = sine_of(ops.gemm, lambda primitive, *_, **__: primitive.name == "infiniops_gemm")
    assert backward_calls(function, normal("float32", ROWS, K), normal("float32", K, N)) == 0


@on_cpu
@pytest.mark.parametrize(("policy", "calls"), [(None, 1), (DOTS, 0)], ids=["nothing", "dots"])
def test_a_fused_run_with_no_derivative_follows_the_policy(implementation, normal, policy, calls):
    x, w = map(jnp.asarray, (normal("float32", ROWS, K), normal("float32", K, N) / 8))

    def scaled(scales):
        return ops.gemm(ops.rms_norm(x, None), w)[::-1] * scales

    function, scales = jax.checkpoint(ops.fuse(scaled), policy=policy), normal("float32", N)
    assert backward_calls(function, scales) == calls  # With nothing kept, the two operators stay one call.
    np.testing.assert_allclose(gradients(function, scales), gradients(scaled, scales), atol=1e-5)


TOKENS, HEADS = 12, 2
ATTENTION = policies.save_only_these_names("flash_attn")
ATTENTIONS = {
    "dense": lambda q, **options: ops.flash_attn_func(*[q[None]] * 3, causal=True, **options)[0],
    "packed": lambda q, **options: ops.flash_attn_varlen_func(
        q, q, q, *[np.array([0, 5, TOKENS])] * 2, 7, 7, causal=True, **options
    ),
}


def attention_layer(attend, x, w):
    q = ops.gemm(x, w).reshape(TOKENS, HEADS, -1)
    return x + ops.gemm(attend(q).reshape(x.shape), w)


def backward_operators(function, *arguments):
    """Which of the forward pass's operators the backward pass runs again."""
    out, pullback = jax.eval_shape(partial(jax.vjp, function), *arguments)
    text = str(jax.make_jaxpr(lambda pullback, out: pullback(out))(pullback, out))
    patterns = {"gemm": "gemm", "attention": "flash_attn_(varlen_)?func"}
    return {name for name, pattern in patterns.items() if re.search(rf"= infiniops_{pattern}\b", text)}


@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize(
    ("policy", "again"),
    [
        (None, {"gemm", "attention"}),
        (policies.save_only_these_names("other"), {"gemm", "attention"}),
        (DOTS, {"attention"}),
        (ATTENTION, {"gemm"}),
        (policies.save_from_both_policies(DOTS, ATTENTION), set()),
        (
            policies.save_and_offload_only_these_names(
                names_which_can_be_saved=[],
                names_which_can_be_offloaded=["flash_attn"],
                offload_src="device",
                offload_dst="pinned_host",
            ),
            {"gemm"},
        ),
    ],
    ids=["nothing", "another name", "dots", "attention", "both", "offloaded"],
)
def test_attention_is_kept_by_its_name(implementation, normal, attention, policy, again):
    layer = partial(attention_layer, partial(ATTENTIONS[attention], deterministic=True))
    x, w = normal("float16", TOKENS, K), normal("float16", K, K) / 8
    function = jax.checkpoint(layer, policy=policy)
    assert backward_operators(function, x, w) == again
    for found, expected in zip(gradients(function, x, w), gradients(layer, x, w), strict=True):
        np.testing.assert_allclose(found, expected, atol=2**-9 * np.abs(expected).max(), rtol=0)


def test_of_attention_only_the_output_and_the_lse_are_kept(implementation, normal):
    function = jax.checkpoint(partial(attention_layer, ATTENTIONS["packed"]), policy=ATTENTION)
    saved = kept(function, normal("float16", TOKENS, K), normal("float16", K, K))
    assert sorted(each.shape for each in saved) == [(HEADS, TOKENS), (TOKENS, HEADS, K // HEADS)]


@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_layer_runs_no_product_or_attention_again(implementation, normal, wrapper, is_inside):
    def layer(x, w):
        return mlp(attention_layer(ATTENTIONS["dense"], x, w[:, :K]), w)

    x = normal("float16", *[3] * (wrapper == "vmap"), TOKENS, K)
    w, wrap = normal("float16", K, 2 * K), WRAPPERS[wrapper]

    def run_again(policy):
        checkpoint = partial(jax.checkpoint, policy=policy)
        function = wrap(checkpoint(layer)) if is_inside else checkpoint(wrap(layer))
        return backward_operators(function, x, w)

    assert run_again(None) == {"gemm", "attention"}
    assert run_again(policies.save_from_both_policies(UNBATCHED_DOTS, ATTENTION)) == set()
