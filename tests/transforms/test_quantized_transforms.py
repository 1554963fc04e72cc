"""A `QuantizedWeight` under `grad`, `vmap`, `scan` and sharding."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import infiniops_jax as ops
from support.hlo import collectives, kernel_calls
from support.quantized import assert_product, dequantize, random_parts

linear = partial(ops.gemm, trans_b=True)
native, on_cpu = pytest.mark.providers("cpu", "cuda"), pytest.mark.providers("cpu")
each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


@pytest.fixture
def weights(rng):
    """A random quantised weight, and the same in float64."""

    def make(format, *shape, **options):
        parts = random_parts(rng, format, shape, **options)
        return ops.QuantizedWeight.from_parts(*parts), dequantize(*parts)

    return make


@native
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_derivatives_of_a_and_c(implementation, weights, normal, format):
    weight, exact = weights(format, 2, 13, 72, group_size=32, zeros=True)
    (a, da), (c, dc, cotangent) = normal("float16", 2, 3, 72), normal("float16", 3, 3, 13)

    @jax.jit
    def both(weight, *point):
        def function(a, c):
            return linear(a, weight, c, 2.0, 0.5, layer=1)

        return jax.jvp(function, point, (da, dc))[1], *jax.vjp(function, *point)[1](cotangent)

    tangent, of_a, of_c = jax.device_get(both(weight, a, c))
    assert_product(tangent, da, exact[1], dc, 2.0, 0.5, implementation="xla")
    assert_product(of_a, cotangent, exact[1].T, alpha=2.0, implementation="xla")
    np.testing.assert_array_equal(of_c, cotangent / 2)


@native
@pytest.mark.parametrize("axes", [(0, None, 0), (None, None, 0), (0, 0, None)], ids=str)
def test_vmap_loops_only_over_weights(implementation, weights, normal, axes):
    outer = [() if axis is None else (2,) for axis in axes]
    weight, exact = weights("int4", *outer[1], 8, 64)
    a, c = normal("float16", *outer[0], 3, 64), normal("float16", *outer[2], 8)
    lowered = jax.jit(jax.vmap(linear, axes)).lower(a, weight, c)
    assert kernel_calls(lowered) == (1, axes[1] == 0)
    out = lowered.compile()(a, weight, c)
    assert_product(out, np.broadcast_to(a, (2, 3, 64)), exact, c[..., None, :], implementation=implementation)


@native
def test_scan_takes_one_layer_of_a_stacked_weight(implementation, weights, normal):
    (weight, exact), a = weights("fp8", 3, 10, 40), normal("float16", 2, 40)
    out = jax.lax.map(partial(linear, a), weight)
    assert_product(out, a, exact, implementation=implementation)


def make_mesh(kind):
    return jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("model",), axis_types=(kind,))


@on_cpu
@each_kind
@pytest.mark.parametrize(
    ("shape", "group_size", "specs", "expected"),
    [
        ((16, 64), 32, (P("model"), P("model")), []),
        ((8, 256), 64, (P(None, "model"), P(None, "model")), ["all-reduce"]),
        ((16, 64), None, (P(None, "model"), P()), ["all-reduce"]),
        ((16, 192), 64, (P(None, "model"), P()), ["all-gather"]),
        ((16, 192), 128, (P(None, "model"), P(None, "model")), ["all-gather"] * 2),
    ],
    ids=["columns", "whole groups", "one scale a row", "a cut group", "a partial group"],
)
def test_k_is_split_only_on_whole_groups(
    implementation, weights, normal, kind, shape, group_size, specs, expected
):
    (weight, exact), mesh = weights("int4", *shape, group_size=group_size, zeros=True), make_mesh(kind)
    a, c = normal("float16", 3, shape[1]), normal("float16", shape[0])
    weight = jax.device_put(
        weight, jax.tree.structure(weight).unflatten(NamedSharding(mesh, s) for s in specs)
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(linear).lower(a, weight, c).compile()
    assert [name for name, _ in collectives(compiled)] == expected
    assert_product(compiled(a, weight, c), a, exact, c, implementation=implementation)


@on_cpu
@each_kind
@pytest.mark.parametrize(
    ("format", "spec"), [("int4", P("model")), ("int4", P(None, "model")), ("fp8", P(None, "model"))], ids=str
)
def test_a_sharded_weight_is_made_and_differentiated_in_place(implementation, normal, kind, format, spec):
    mesh, a = make_mesh(kind), normal("float32", 1, 256)
    dense = jax.device_put(normal("float32", 64, 256), NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        weight = ops.quantize(dense, format)
        exact = dequantize(*jax.device_get(weight.parts()))
        gradient = jax.jit(jax.grad(lambda a, w: linear(a, w).sum())).lower(a, weight).compile()
    assert weight.values.sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)
    assert all(size <= a.size for _, size in collectives(gradient))
    assert_product(gradient(a, weight), np.ones((1, 64), "f4"), exact.T, implementation="xla")


@pytest.mark.providers("cpu", "xla")
@pytest.mark.parametrize(("columns", "scales_spec"), [(960, P(None, "model")), (512, P())])
def test_shard_map_may_not_cut_a_group(implementation, weights, normal, columns, scales_spec):
    """Each shard alone would pass for a weight with other groups."""
    (weight, _), a = weights("int4", 16, columns, group_size=128), normal("float32", 3, columns)
    specs = P(None, "model"), jax.tree.structure(weight).unflatten([P(None, "model"), scales_spec])

    @partial(jax.shard_map, mesh=make_mesh(AxisType.Auto), in_specs=specs, out_specs=P())
    def row_parallel(a, weight):
        return jax.lax.psum(linear(a, weight, implementation=implementation), "model")

    with pytest.raises(ValueError, match="whole groups"):
        jax.jit(row_parallel)(a, weight)


@pytest.mark.providers("cpu", "xla")
def test_in_shard_map_a_weight_is_its_shard(implementation, weights, normal):
    (weight, exact), a = weights("fp8", 16, 256, group_size=128, block_rows=128), normal("float32", 3, 256)

    @partial(jax.shard_map, mesh=make_mesh(AxisType.Auto), in_specs=P(None, "model"), out_specs=P())
    def row_parallel(a, weight):
        assert weight.shape == (16, 128)
        return jax.lax.psum(linear(a, weight, implementation=implementation), "model")

    out, gradient = jax.jit(
        lambda *x: (row_parallel(*x), jax.grad(lambda a: row_parallel(a, x[1]).sum())(x[0]))
    )(a, weight)
    assert_product(out, a, exact, implementation=implementation)
    assert_product(gradient, np.ones((3, 16), "f4"), exact.T, implementation=implementation)
