"""What the examples of `fused_experts` and `grouped_mm` leave out: memory, NaNs in gradients, and widths."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import assert_same_results
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import infiniops_jax as ops
from support import assert_same_bits
from support.experts import assert_mixed, expert_weights, routings
from support.hlo import collectives, makers_of
from support.quantized import dequantize, random_parts

on_cpu, on_xla = pytest.mark.providers("cpu"), pytest.mark.providers("xla")


def gradient(*argnums, **options):
    return jax.grad(lambda *x: jnp.sin(ops.fused_experts(*x, **options).astype("float32")).sum(), argnums)


@on_xla
@pytest.mark.parametrize("format", [None, "int4"])
def test_no_array_is_experts_times_tokens_or_a_copy_of_the_weights(implementation, format):
    tokens, experts, hidden, topk = 1024, 4096, 128, 2
    x, w1, w2, weights = (
        jax.ShapeDtypeStruct(shape, "bfloat16")
        for shape in [(tokens, hidden), (experts, 256, hidden), (experts, hidden, 128), (tokens, topk)]
    )
    if format:
        w1, w2 = (jax.eval_shape(partial(ops.quantize, format=format), w) for w in (w1, w2))
    both = jax.value_and_grad(
        lambda *x: ops.fused_experts(*x, implementation=implementation).sum(dtype="float32"), (0, 3)
    )
    compiled = jax.jit(both).lower(x, w1, w2, weights, np.zeros((tokens, topk), np.int32)).compile()
    # The smaller weight takes 128 MiB in bfloat16, and a row for each token and expert would take 1 GiB.
    assert compiled.memory_analysis().temp_size_in_bytes < 96 * 2**20


@on_cpu
def test_a_tile_of_the_backward_pass_updates_one_group_s_gradient(implementation):
    def loss(b, a, offs):
        return ops.grouped_mm(a, b, offs=offs, implementation=implementation).sum(dtype="float32")

    a, b = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(1000, 64), (300, 64, 64)])
    compiled = jax.jit(jax.grad(loss)).lower(b, a, np.zeros(300, np.int32)).compile()
    makers = makers_of(compiled, [b.shape])
    assert any("dynamic-update-slice" in maker for maker in makers)
    assert not [maker for maker in makers if "f32[" in maker or maker.endswith((" add(", " copy("))]


@pytest.mark.providers("cpu", "cuda")
def test_a_nan_reaches_only_the_gradients_of_its_own_token_and_experts(implementation, rng, normal):
    x, (w1, w2) = normal("bfloat16", 40, 16), expert_weights(rng, "bfloat16", 6, 16, 8)
    weights, ids = normal("float32", 40, 2), rng.integers(-1, 4, size=(40, 2))
    ids[-3:] = [-1, -1], [0, 6], [4, -1]
    function = jax.jit(gradient(0, 1, 2, 3, implementation=implementation))
    clean = jax.device_get(function(x, w1, w2, weights, ids))
    x[-3:] = w1[5] = w2[5] = weights[ids == -1] = np.nan
    spoiled = jax.device_get(function(x, w1, w2, weights, ids))
    for found, wanted, own in zip(spoiled, clean, (-1, 4, 4, (-1, 0)), strict=True):
        assert np.isnan(found[own]).all()
        found, wanted = found.copy(), wanted.copy()
        found[own] = wanted[own] = 0
        assert 0 < abs(wanted).max() < np.inf
        assert_same_bits(found, wanted)


@on_cpu
def test_quantised_experts_have_the_gradients_of_their_dense_weights(implementation, rng, normal):
    x, weights, ids = normal("float32", 9, 32), normal("float32", 9, 2), rng.integers(4, size=(9, 2))
    w1, w2 = expert_weights(rng, "float32", 4, 32, 8)
    packed = ops.quantize(w1, "int4")

    def of_scales(x, scales, decode):
        weight = decode(ops.QuantizedWeight(packed.values, scales))
        return jnp.sin(ops.fused_experts(x, weight, w2, weights, ids, implementation=implementation)).sum()

    found, wanted = (
        jax.jit(jax.grad(partial(of_scales, decode=decode), (0, 1)))(x, packed.scales)
        for decode in (lambda weight: weight, ops.QuantizedWeight.dequantize)
    )
    assert_same_results(found, wanted)


@on_cpu
def test_each_member_of_a_vmap_has_its_own_gradient(implementation, normal):
    def loss(b, a, offs):
        return ops.grouped_mm(a, b, offs=offs, implementation=implementation).sum()

    a, offs = normal("float32", 2, 5, 3), np.int32([[1, 5], [3, 4]])
    found = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(normal("float32", 2, 3, 1), a, offs)
    wanted = [[a[0, :1].sum(0), a[0, 1:].sum(0)], [a[1, :3].sum(0), a[1, 3]]]
    assert_same_results([found[..., 0]], [np.array(wanted)])


def mesh_of(kind, shape):
    devices = np.array(jax.devices("cpu")[: math.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(devices, ("data", "model"), axis_types=(kind,) * 2)


def placed(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]


@on_cpu
@pytest.mark.parametrize(
    ("kind", "shape", "over", "format"),
    [
        (AxisType.Auto, (2, 3), "model", "int4"),
        (AxisType.Explicit, (3, 2), ("model", "data"), None),
    ],
    ids=str,
)
def test_a_sharded_width_pairs_each_gate_with_its_up(implementation, rng, normal, kind, shape, over, format):
    given = exact = expert_weights(rng, "float32", 3, 32, 192, 2)
    if format:
        parts = [random_parts(rng, format, each.shape, group_size=32) for each in given]
        given, exact = (
            [ops.QuantizedWeight.from_parts(*each) for each in parts],
            [dequantize(*p) for p in parts],
        )
    x, weights, ids = (
        normal("float32", 2, 3, 32),
        normal("float32", 2, 3, 2),
        routings(rng, 6, 3, 2)["bad ids"],
    )
    tokens, mesh = P(*("data" if size == shape[0] else None for size in (2, 3))), mesh_of(kind, shape)
    specs = [tokens, P(None, None, over), P(None, None, None, over), tokens, tokens]
    arguments = placed(mesh, [x, *given, weights, ids.reshape(2, 3, 2)], specs)
    with jax.set_mesh(mesh):
        compiled = jax.jit(ops.fused_experts).lower(*arguments, layer=1).compile()
    out = np.asarray(compiled(*arguments, layer=1)).reshape(6, 32)
    assert_mixed(out, x.reshape(6, 32), exact[0][1], exact[1][1], weights.reshape(6, 2), ids)
    assert np.isnan(compiled(*arguments, layer=2)).all()
    shard = jax.tree.leaves(arguments[1])[0].addressable_shards[0].data
    assert max(size for _, size in collectives(compiled)) <= shard[0].size


@on_cpu
def test_gradients_are_the_same_over_a_mesh(implementation, rng, normal):
    x, weights = normal("float32", 6, 8), normal("float32", 6, 2)
    arguments = x, *expert_weights(rng, "float32", 4, 8, 4), weights, rng.integers(-1, 4, size=(6, 2))
    wanted = jax.jit(gradient(0, 1, 2, 3))(*arguments)
    specs = (P("data"), P("model"), P("model"), P("data"), P("data"))
    with jax.set_mesh(mesh := mesh_of(AxisType.Explicit, (2, 2))):
        assert_same_results(jax.jit(gradient(0, 1, 2, 3))(*placed(mesh, arguments, specs)), wanted)

    specs = (P("data"), P(), P(), P("data"), P("data"))
    mapped = jax.shard_map(
        ops.fused_experts, mesh=mesh_of(AxisType.Auto, (2, 2)), in_specs=specs, out_specs=P("data")
    )
    found = jax.jit(jax.grad(lambda *x: jnp.sin(mapped(*x)).sum(), (0, 1, 2, 3)))(*arguments)
    assert_same_results(found, wanted)
