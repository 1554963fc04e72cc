"""Outside `jit`, each computation compiles once, whatever new objects its trace makes."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import infiniops_jax as ops


def custom_vjp(f, x):
    function = jax.custom_vjp(f)
    function.defvjp(lambda x: (f(x), None), lambda _, cotangent: (cotangent,))
    return function(x)


def custom_vmap(f, x):
    function = jax.custom_batching.custom_vmap(f)
    function.def_vmap(lambda size, mapped, x: (f(x), *mapped))
    return function(x)


def shard_map(f, x):
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices()[:1])
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(x)


def in_scan(f, x):
    return lax.scan(lambda x, _: (f(x), None), x, length=1)[0]


def callback(f, x):
    return jax.pure_callback(lambda x: f(np.asarray(x)), jax.ShapeDtypeStruct(x.shape, x.dtype), x)


# Each gives `f(x)`.
WAYS = {
    "relu": pytest.param(lambda f, x: jax.nn.relu(f(x)), marks=pytest.mark.smoke),
    "custom_vjp": custom_vjp,
    "custom_vmap": custom_vmap,
    "checkpoint": lambda f, x: jax.checkpoint(f, policy=lambda *_, **__: True)(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "donating jit": lambda f, x: jax.jit(f, donate_argnums=0)(x + 0),
    "scan": in_scan,
    "cond": lambda f, x: lax.cond(x[0] > 0, f, jnp.negative, x),
    "while": lambda f, x: lax.while_loop(lambda c: c[0], lambda c: (False, f(c[1])), (True, x))[1],
    "shard_map": shard_map,
    "reduce": lambda f, x: lax.reduce(f(x)[None], 0.0, lambda a, b: a + b, [0]),
    "scatter": lambda f, x: x.at[jnp.arange(2)].apply(lambda _: 0.0) + f(x),
    "linear_solve": lambda f, x: lax.custom_linear_solve(lambda x: x, x, lambda _, x: f(x), symmetric=True),
    "linear_call": lambda f, x: jax.custom_derivatives.linear_call(lambda _, x: f(x), lambda _, x: x, (), x),
    "debug.print": lambda f, x: (jax.debug.print("{} {}", x, "text"), f(x))[1],
    "pure_callback": callback,
    "io_callback": lambda f, x: io_callback(lambda x: f(np.asarray(x)), x, x, ordered=True),
    "callback in scan": lambda f, x: in_scan(partial(callback, f), x),
    "callback in donating jit": lambda f, x: jax.jit(partial(callback, f), donate_argnums=0)(x + 0),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_it_compiles_once_and_follows_the_closure(way, caplog):
    def run(factors):
        return ops.fuse(lambda x: way(lambda x: x * factors, ops.copy(x, x)))(jnp.array([1.0, 2.0])).tolist()

    assert run(np.float32([2, 3])) == [2, 6]
    with jax.log_compiles():
        assert run(np.float32([2, 3])) == [2, 6]
    assert "Compiling" not in caplog.text
    assert run(np.float32([2, 4])) == [2, 8]


@pytest.mark.parametrize("make", [float, jnp.float32, lambda value: np.full(1, value, "float32")])
def test_an_inner_jit_sees_each_value_of_its_closure(make):
    for value, expected in [(0.0, np.inf), (-0.0, -np.inf), (2.0, 0.5)]:
        assert ops.fuse(jax.jit(partial(lambda scale, x: x / scale, make(value))))(jnp.ones(1)) == expected


def test_each_call_runs_its_own_callbacks(caplog):
    def run(number):
        seen = []

        def function(x):
            jax.debug.callback(lambda x: seen.append(int(x)), x)
            jax.debug.callback(lambda x: seen.append(-int(x)), x)

        ops.fuse(function)(jnp.array(number))
        return sorted(seen)

    assert run(1) == [-1, 1]
    with jax.log_compiles():
        assert run(2) == [-2, 2]
    assert "Compiling" not in caplog.text
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, range(30))) == [[-number, number] for number in range(30)]


def test_a_derivative_uses_its_own_rule():
    def function(slope, x):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return identity(x)

    for slope in (2.0, 3.0):
        fused = ops.fuse(partial(function, slope))
        assert (fused(jnp.array(1.0)), jax.grad(fused)(1.0)) == (1, slope)


def test_the_cache_keeps_no_array_of_a_closure():
    weight = jnp.ones(7)
    ops.fuse(lambda x, weight=weight: (lambda: jax.nn.relu(x * weight))())(jnp.ones(7)).block_until_ready()
    weight = weakref.ref(weight)
    gc.collect()
    assert weight() is None
