"""A run keeps what only derivatives can see, so `grad(jit(fuse(f)))` is `grad(f)`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals

import infiniops_jax as ops
from support.hlo import runs_of

pytestmark = pytest.mark.providers("cpu", "cuda")


def norm(x):
    return ops.rms_norm(x, None)


@jax.custom_jvp
def doubled(x):
    """Its rule is not its derivative."""
    return 2 * x


doubled.defjvps(lambda tangent, _, x: tangent * jnp.cos(x))


@jax.custom_jvp
def straight_through_norm(x):
    return norm(x)


straight_through_norm.defjvps(lambda tangent, *_: tangent)


def layer(x, w):
    return x + checkpoint_name(jnp.tanh(checkpoint_name(norm(x) * w, "scaled")), "activated") * x


BETWEEN = {
    "stop_gradient": lambda x, w: x * jax.lax.stop_gradient(x * w) + w,
    "custom_jvp": lambda x, w: doubled(x * w),
    "custom_jvp of an operator": lambda x, w: straight_through_norm(x * w) * w,
    "relu at 0": lambda x, w: jax.nn.relu(x - jax.lax.stop_gradient(x)) + x * w,
    "checkpoint": jax.checkpoint(layer),
    "checkpoint of arithmetic": jax.checkpoint(lambda x, w: jax.nn.gelu(x) * w),
    "checkpoint with work for XLA": jax.checkpoint(lambda x, w: norm(x) * jnp.cos(w[::-1])),
    "nested": jax.checkpoint(jax.jit(lambda x, w: jax.checkpoint(layer)(doubled(x), w))),
}


def assert_close(actual, expected):
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), actual, expected)


@pytest.mark.parametrize("name", BETWEEN)
def test_it_is_one_custom_call_with_the_plain_functions_derivatives(implementation, normal, name):
    def function(x, w):
        return norm(BETWEEN[name](norm(x), w))

    def gradients(function):
        return jax.jit(jax.grad(lambda x, w: (function(x, w) * weights).sum(), (0, 1)))(x, w)

    x, w, weights = normal("float32", 3, 16), normal("float32", 16), normal("float32", 3, 16)
    fused = jax.jit(ops.fuse(function))
    assert len(runs_of(fused.lower(x, w))) == 1
    assert_close(fused(x, w), jax.jit(function)(x, w))
    assert_close(gradients(fused), gradients(function))
    assert_close(gradients(jax.vmap(fused, (0, None))), gradients(function))


def test_forward_mode_and_second_derivatives(implementation, normal):
    def function(x, w):
        return norm(BETWEEN["nested"](norm(x), w))[0]

    x, w = normal("float32", 2, 8)
    actual, expected = (jax.jit(jax.hessian(f))(x, w) for f in (jax.jit(ops.fuse(function)), function))
    assert_close(actual, expected)


@pytest.mark.parametrize("between", [jnp.negative, jnp.sin], ids=["in the same run", "in a later run"])
def test_stop_gradient_shields_an_operator_that_has_no_derivative(implementation, normal, between):
    def function(x):
        heads = between(norm(jax.lax.stop_gradient(norm(x))))
        return norm(x) * ops.flash_attn_with_kvcache(heads, heads, heads)

    x, tangent = normal("float16", 2, 1, 1, 2, 32)
    actual, expected = (jax.jvp(f, [x], [tangent])[1] for f in (jax.jit(ops.fuse(function)), function))
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_vmap_leaves_a_result_of_a_checkpoint_unmapped(implementation, normal):
    function = jax.checkpoint(lambda x, w: (norm(x * w), norm(w)))
    x, w = normal("float32", 3, 16), normal("float32", 16)
    assert_close(jax.vmap(jax.jit(ops.fuse(function)), (0, None), (0, None))(x, w), function(x, w))


POLICIES = {
    "nothing": None,
    "one name": jax.checkpoint_policies.save_only_these_names("activated"),
    "both names": jax.checkpoint_policies.save_only_these_names("scaled", "activated"),
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("is_inside", [True, False])
def test_it_rematerialises_as_the_policy_says(implementation, normal, capsys, policy, is_inside):
    def model(x, w):
        return norm(layer(layer(x, w), w))

    def work(wrap):
        """The shapes of the saved residuals, and how often the gradient computes a tanh."""
        checkpoint = partial(jax.checkpoint, policy=POLICIES[policy])
        function = jax.jit(wrap(checkpoint(model))) if is_inside else checkpoint(jax.jit(wrap(model)))
        print_saved_residuals(function, x, w)
        saved = sorted(line.split()[0] for line in capsys.readouterr().out.splitlines())
        text = jax.jit(jax.value_and_grad(lambda x, w: function(x, w).sum(), (0, 1))).lower(x, w).as_text()
        return saved, text.count("stablehlo.tanh"), "optimization_barrier" in text

    x, w = normal("float32", 3, 16), normal("float32", 16)
    saved, tanhs, has_barrier = work(ops.fuse)
    assert (saved, tanhs, has_barrier) == work(lambda function: function)
    assert saved.count("f32[3,16]") == {"nothing": 1, "one name": 3, "both names": 5}[policy]
    assert has_barrier


def test_a_fused_backward_pass_keeps_its_barrier(implementation, normal):
    gradient = jax.grad(lambda x, w: norm(jax.checkpoint(layer)(norm(x), w))[0, 0], (0, 1))
    x, w = normal("float32", 3, 16), normal("float32", 16)
    fused = jax.jit(ops.fuse(gradient))
    assert "optimization_barrier" in fused.lower(x, w).as_text()
    assert_close(fused(x, w), jax.jit(gradient)(x, w))
