"""Which runs `fuse` finds. These read jaxprs, and run no kernel."""

import logging
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import check_jaxpr, jaxprs_in_params

import infiniops_jax as ops

X = np.ones((2, 16), np.float32)


def norm(x):
    return ops.rms_norm(x, None)


def outline(jaxpr):
    """Each equation's name. A run is the list of its own, and any other call a dictionary."""
    entries = []
    for equation in jaxpr.eqns:
        name = equation.primitive.name.removeprefix("infiniops_")
        inner = [entry for called in jaxprs_in_params(equation.params) for entry in outline(called)]
        entries.append(inner if name == "run" else {name: inner} if inner else name)
    return entries


def fused(function, *arguments):
    traced = jax.make_jaxpr(ops.fuse(function))(*arguments or [X])
    check_jaxpr(traced.jaxpr)
    return outline(traced.jaxpr)


def test_operators_and_the_views_between_them_make_one_run():
    def function(x):
        a, b = jnp.split(norm(x).reshape(2, 2, 8), 2, axis=1)
        return ops.fused_add_rms_norm(a.squeeze(1)[None, :, :4], b[:, :, 4:][None, :, 0], None)

    (run,) = fused(function)
    assert [name for name in run if "norm" in name] == ["rms_norm", "fused_add_rms_norm"]
    assert {"reshape", "split", "squeeze", "broadcast_in_dim", "slice"} < set(run)


def test_an_operation_ends_a_run_only_if_it_needs_a_value_of_it():
    assert fused(lambda x: norm(jnp.sin(norm(x)))) == [["rms_norm"], "sin", ["rms_norm"]]
    assert fused(lambda x: ops.copy(norm(x), jnp.sin(x))) == ["sin", ["rms_norm", "copy"]]


def test_elementwise_work_joins_a_run_only_between_its_operators():
    def function(x):
        y = norm(x)
        return jnp.exp(y), norm(y * -x), abs(x)

    assert fused(function) == ["neg", "abs", ["rms_norm", "mul", "rms_norm"], "exp"]


def test_elementwise_work_that_only_xla_reads_is_left_to_it():
    assert fused(lambda x: norm(jnp.sin(-norm(x)))) == [["rms_norm"], "neg", "sin", ["rms_norm"]]


def test_a_broadcast_is_in_the_run_for_elementwise_work_and_outside_for_an_operator():
    def function(x):
        return ops.copy(norm(x) + jnp.ones_like(x), jnp.zeros_like(x))

    assert fused(function) == ["broadcast_in_dim", ["rms_norm", "broadcast_in_dim", "add", "copy"]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.astype("int32").astype("float32"),
        lambda x: x.astype("float8_e5m2").astype("float32"),
        lambda x: x**0.3,
        lambda x: x**100,
        lambda x: jax.lax.exp(x, accuracy=jax.lax.AccuracyMode.HIGHEST),
        jax.lax.optimization_barrier,
    ],
)
def test_what_the_kernels_cannot_do_exactly_ends_a_run(function):
    first, *_, last = fused(lambda x: norm(function(norm(x))))
    assert first == last == ["rms_norm"]


def test_a_run_keeps_what_derivatives_need():
    def function(x):
        return norm(jax.checkpoint(norm)(jax.nn.relu(jax.lax.stop_gradient(norm(x)))))

    ((_, stop, relu, checkpoint, _),) = fused(function)
    assert (stop, list(relu), list(checkpoint)) == ("stop_gradient", ["custom_jvp_call"], ["remat2"])


def test_a_view_is_made_where_it_is_read():
    def function(x):
        half = norm(x)[:, :8]
        return half, norm(half), -x[:, :4]

    assert fused(function) == ["slice", "neg", ["rms_norm", "slice", "rms_norm"], "slice"]


def test_only_the_values_that_are_read_later_leave_a_run():
    (equation,) = jax.make_jaxpr(ops.fuse(lambda x: ops.silu_and_mul(norm(norm(x)))))(X).eqns
    assert [var.aval.shape for var in (*equation.invars, *equation.outvars)] == [(2, 16), (2, 8)]


def test_operators_whose_results_are_not_used_are_dropped():
    assert fused(lambda x: [-ops.silu_and_mul(x), norm(x)][1]) == [["rms_norm"]]


def test_a_refs_get_and_swap_join_the_run():
    def function(x, residual):
        for _ in range(3):
            ops.fused_add_rms_norm(x, residual, None)

    assert fused(function, jax.new_ref(X), jax.new_ref(X)) == [
        "get",
        "get",
        ["fused_add_rms_norm"] * 3,
        "swap",
        "swap",
    ]


def test_any_other_use_of_a_written_ref_ends_the_run():
    def function(x, out):
        ops.copy(x, out)
        part = out[:, :4]
        return norm(part)

    assert fused(function, X, jax.new_ref(X)) == ["get", ["copy"], "swap", "get", ["rms_norm"]]


def test_a_jit_or_another_fuse_becomes_part_of_the_run():
    weight = np.ones(16, np.float32)
    layer = jax.jit(lambda x: ops.rms_norm(x, weight))
    assert fused(lambda x: layer(ops.fuse(norm)(layer(x)))) == [["rms_norm"] * 3]


def twice(x):
    return norm(norm(x))


def on_shards(function):
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("scan", lambda x: jax.lax.scan(lambda x, _: (twice(x), None), x, length=3)[0]),
        ("while", lambda x: jax.lax.while_loop(lambda x: x[0, 0] < 0, twice, x)),
        ("cond", lambda x: jax.lax.cond(x[0, 0] < 0, twice, jnp.negative, x)),
        ("jit", jax.jit(twice, donate_argnums=0)),
        ("shard_map", on_shards(twice)),
    ],
)
def test_it_looks_into_calls(name, function):
    assert ["rms_norm", "rms_norm"] in fused(function)[-1][name]


def test_an_all_reduce_ends_a_run():
    function = on_shards(ops.fuse(lambda x: twice(jax.lax.psum(twice(x), "rows"))))
    (call,) = outline(jax.make_jaxpr(function)(X).jaxpr)
    assert [entry for entry in call["shard_map"] if isinstance(entry, list)] == [["rms_norm"] * 2] * 2


@pytest.mark.parametrize("search_first", [False, True])
def test_argmax_takes_on_the_largest_log_softmax(search_first):
    def function(x):
        parts = [lambda: jax.nn.log_softmax(x).max(-1), lambda: ops.argmax(x, -1)]
        return [part() for part in (parts[::-1] if search_first else parts)]

    assert fused(function) == [["argmax"]]


@jax.jit
def log_softmax(x):
    return -x


@pytest.mark.parametrize(
    "other",
    [
        lambda x: jax.nn.log_softmax(x, axis=0).max(-1),
        lambda x: jax.nn.log_softmax(x).max(0),
        lambda x: jax.nn.log_softmax(x).min(-1),
        lambda x: jax.nn.log_softmax(-x).max(-1),
        lambda x: log_softmax(x).max(-1),
    ],
)
def test_argmax_leaves_anything_else_alone(other):
    assert "with_logprobs" not in str(jax.make_jaxpr(ops.fuse(lambda x: (ops.argmax(x, -1), other(x))))(X))


def test_the_jaxpr_and_the_log_say_what_ended_each_run(caplog):
    with caplog.at_level(logging.DEBUG, "infiniops_jax"):
        traced = jax.make_jaxpr(ops.fuse(lambda x: norm(jnp.sin(twice(x)))))(X)
    assert [equation.params.get("ends_at") for equation in traced.eqns] == ["sin", None, "return"]
    first, second = caplog.messages
    assert first.startswith(f"fuse: a run of 2 rms_norm ends at `sin`, from {__file__}:")
    assert second == "fuse: a run of 1 rms_norm ends at `return`"


def test_what_is_not_an_array_stays_static_both_ways():
    @dataclass
    class Unhashable:
        times: int

    @ops.fuse
    def function(x, settings, *, name, epsilon):
        """Its own words."""
        for _ in range(settings.times):
            x = ops.rms_norm(x, None, epsilon)
        return {"x": x, "name": name, "settings": settings}

    def outer(x):
        result = function(x, Unhashable(2), name="a", epsilon=0.5)
        assert (result["name"], result["settings"]) == ("a", Unhashable(2))
        return result["x"]

    assert outline(jax.make_jaxpr(outer)(X).jaxpr) == [["rms_norm"] * 2]
    assert (function.__name__, function.__doc__) == ("function", "Its own words.")


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: jax.grad(lambda x: f(x).sum())])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_vmap_and_grad_leave_no_run(transform, wrap):
    assert "infiniops_run" not in str(jax.make_jaxpr(transform(wrap(ops.fuse(twice))))(X))


def test_without_jit_it_is_the_plain_function_and_sees_bad_indices():
    with jax.disable_jit(), pytest.raises(ValueError, match=r"`input`.*got 7"):
        ops.fuse(partial(ops.embedding, weight=X))(jnp.array([7]))


def test_it_leaks_no_tracer_and_adds_no_effect():
    with jax.checking_leaks():
        assert not jax.make_jaxpr(ops.fuse(twice))(X).effects


def test_it_takes_a_function():
    with pytest.raises(TypeError, match="fuse: `function` must be callable, got int"):
        ops.fuse(3)
