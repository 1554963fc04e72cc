"""Indices that a function holds as constants. JAX hands those to an operator's rules as NumPy arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import CALLS, assert_same_results

import infiniops_jax as ops


def grad(f):
    return jax.grad(lambda x: f(x).sum(dtype="float32"))


def jvp(f):
    return lambda x: jax.jvp(f, [x], [x])[1]


def vmap(f):
    return lambda x: jax.vmap(f)(jnp.stack([x, x]))[0]


def scan(f):
    return lambda x: jax.lax.map(f, x[None])[0]


NESTINGS = [
    (grad, jax.jit),
    (jvp, vmap, jax.jit),
    (vmap, grad, scan),
    (grad, jax.checkpoint, jax.jit, ops.fuse),
]


def nested(nesting, function):
    for transform in reversed(nesting):
        function = transform(function)
    return function


@pytest.mark.parametrize("name", CALLS)
def test_every_operator_takes_constants_under_nested_transformations(implementation, rng, name):
    call, operands = CALLS[name], CALLS[name].draw(rng)
    moving = next(key for key, value in operands.items() if jnp.issubdtype(value.dtype, jnp.floating))
    is_attention = call.operator.__name__.startswith("flash_attn")

    def function(x):
        results = call.on(implementation)(operands | {moving: x})
        floats = (each for each in results if jnp.issubdtype(each.dtype, jnp.floating))
        return next(floats, results[0]).astype("float32")

    nestings = [(vmap, jax.jit, scan)] if is_attention and implementation != "xla" else NESTINGS
    # A shared cache cannot be written by a batch.
    for nesting in (each for each in nestings if not (vmap in each and call.written)):
        jax.eval_shape(nested(nesting, function), operands[moving])


@pytest.mark.providers("xla")
@pytest.mark.parametrize("make", [np.int32, jnp.array])
def test_the_gradient_of_a_jit_with_constant_bounds(implementation, normal, make):
    def function(v):
        bounds, zeros = make([0, 2, 3]), jnp.zeros_like(v)
        options = {"causal": True, "implementation": implementation}
        return ops.flash_attn_varlen_func(zeros, zeros, v, bounds, bounds, 2, 2, **options)

    # With equal scores, each query takes the mean of the values that it sees.
    expected = np.float32([1 + 1 / 2, 1 / 2, 1]).reshape(3, 1, 1)
    assert_same_results([grad(jax.jit(function))(normal("float32", 3, 1, 1))], [expected])
