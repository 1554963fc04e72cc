"""Calls over a mesh of CPU devices, against the same calls on one device."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import BOTH, CALLS, PACKED, ROWS, STACKED_PAGES, TOKENS, WHOLE, ExampleCall, assert_same_results
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import infiniops_jax as ops
from infiniops_jax import providers
from infiniops_jax._primitive import Example
from support import assert_same_bits
from support.hlo import collectives, makers_of

AUTO, EXPLICIT, MIXED = (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Auto, AxisType.Explicit)
each_kind = pytest.mark.parametrize("kinds", [AUTO, EXPLICIT], ids=["auto", "explicit"])
on_cpu = pytest.mark.providers("cpu")


def make_mesh(kinds, shape=(2, 2)):
    devices = np.array(jax.devices("cpu")[: math.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(devices, ("data", "model"), axis_types=kinds)


def place(operands, specs, mesh):
    return {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in operands.items()}


def addresses(arrays):
    return [shard.data.unsafe_buffer_pointer() for array in arrays for shard in array.addressable_shards]


def run_sharded(call, implementation, operands, specs, mesh):
    """Checks the results with the written operands donated. Returns them and the compiled program."""
    function, placed = call.on(implementation), place(operands, specs, mesh)
    written = [placed.pop(name).copy() for name in call.written]
    before = addresses(written)
    jitted = jax.jit(
        lambda x, written: function(x | dict(zip(call.written, written, strict=True))), donate_argnums=1
    )
    with jax.set_mesh(mesh):
        compiled = jitted.lower(placed, written).compile()
    results = compiled(placed, written)
    assert_same_results(results, jax.jit(function)(operands))
    for result in results:  # Copies of a shard must agree, and reading an array looks at only one.
        for shard in result.addressable_shards:
            assert_same_bits(shard.data, np.asarray(result)[shard.index])
    if implementation != "xla" and any("cache" in name for name in call.written):
        assert addresses(results[-2:]) == before
        assert not makers_of(compiled, [results[-1].addressable_shards[0].data.shape, results[-1].shape])
    return results, compiled


def assert_sharded_as(results, specs, mesh):
    for result, spec in zip(results, specs, strict=True):
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, spec), result.ndim)


@on_cpu
@each_kind
@pytest.mark.parametrize("name", CALLS)
def test_a_call_runs_on_shards_and_moves_nothing(implementation, rng, name, kinds):
    call, mesh = CALLS[name], make_mesh(kinds)
    results, compiled = run_sharded(call, implementation, call.draw(rng), call.specs, mesh)
    assert not collectives(compiled)
    assert_sharded_as(results, call.result_specs, mesh)


@pytest.mark.providers("xla")
@pytest.mark.parametrize(
    ("name", "kinds"), [("dense_append_one_kv_head", AUTO), ("paged_prefill", EXPLICIT), ("linear", MIXED)]
)
def test_the_definitions_move_nothing_either(implementation, rng, name, kinds):
    call = CALLS[name]
    assert not collectives(run_sharded(call, implementation, call.draw(rng), call.specs, make_mesh(kinds))[1])


INDEXED_APPEND = ExampleCall(
    ops.flash_attn_with_kvcache,
    Example(
        lambda d: {
            **{name: d.floats(4, 1, 2, 8) for name in "qkv"},
            **{name: d.floats(6, 11, 2, 8) for name in ("k_cache", "v_cache")},
            "cache_seqlens": np.int32([4, -1, 9, 2]),
            "cache_batch_idx": np.int32([5, 0, 1, 6]),
            "return_softmax_lse": True,
        },
        dict.fromkeys(("q", "k", "v", "k_cache", "v_cache"), TOKENS)
        | dict.fromkeys(("cache_seqlens", "cache_batch_idx"), ROWS),
        written=("k_cache", "v_cache"),
    ),
)
BY_BATCH = {**dict.fromkeys("qkv", TOKENS), "cache_seqlens": ROWS, "block_table": ROWS}

# Each call, the specs that differ from its own, and the operand that must not move.
NEED_TO_TALK = {
    "paged append by batch": (CALLS["paged_append"], BY_BATCH, "k_cache"),
    "paged tree by batch": (CALLS["paged_tree_verify"], BY_BATCH, "k_cache"),
    "cache write by token": (
        CALLS["cache_write"],
        {"key": BOTH, "value": BOTH, "slot_mapping": ROWS},
        "key_cache",
    ),
    "indexed rows": (INDEXED_APPEND, {}, "k_cache"),
    "indexed copies": (
        INDEXED_APPEND,
        dict.fromkeys(INDEXED_APPEND.written, P(None, None, "model")),
        "k_cache",
    ),
    "summed axis": (CALLS["linear"], {"a": TOKENS, "b": P(None, None, "model"), "c": WHOLE}, "b"),
    "grouped summed axis": (CALLS["grouped_mm"], {"mat_a": BOTH, "mat_b": PACKED}, "mat_b"),
    "experts": (CALLS["fused_experts"], {"w1": PACKED, "w2": PACKED}, "w2"),
    "vocabulary": (CALLS["embedding"], {"input": WHOLE, "weight": P("model")}, "weight"),
    "vocabulary with max_norm": (
        CALLS["embedding_max_norm"],
        {"input": ROWS, "weight": P("model")},
        "weight",
    ),
}


@on_cpu
@each_kind
@pytest.mark.parametrize("case", NEED_TO_TALK)
def test_devices_exchange_tokens_and_never_a_cache(implementation, rng, case, kinds):
    call, changes, resident = NEED_TO_TALK[case]
    operands = call.draw(rng)
    _, compiled = run_sharded(call, implementation, operands, call.specs | changes, make_mesh(kinds))
    assert max(size for _, size in collectives(compiled)) < operands[resident].size


@on_cpu
@each_kind
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("rms_norm", {"input": TOKENS, "weight": P("model")}),
        ("silu_and_mul", {"input": TOKENS}),
        ("sample_one_key", {"logits": BOTH}),
        ("rotary_one_key_head", {"key": BOTH}),
        ("packed_prefill", {"q": P("data", "model"), "k": ROWS}),
        ("dense_decode", {"q": P(None, None, ("data", "model"))}),
    ],
)
def test_a_sharding_that_no_kernel_can_use_is_still_right(implementation, rng, name, changes, kinds):
    call = CALLS[name]
    run_sharded(call, implementation, call.draw(rng), call.specs | changes, make_mesh(kinds))


@on_cpu
@pytest.mark.parametrize(
    ("shape", "spec"), [((3, 2), BOTH), ((2, 3), P("model", "data")), ((3, 2), P(("model", "data")))]
)
def test_any_order_of_mesh_axes_is_followed(implementation, normal, shape, spec):
    operands = {"input": normal("float32", 6, 6, 4)}
    mesh = make_mesh(AUTO, shape)
    assert not collectives(
        run_sharded(CALLS["silu_and_mul"], implementation, operands, {"input": spec}, mesh)[1]
    )


def test_argmax_searches_a_whole_sharded_array(normal):
    x = normal("float32", 4, 6)
    assert ops.argmax(jax.device_put(x, NamedSharding(make_mesh(EXPLICIT), PACKED))) == x.argmax()


@on_cpu
@each_kind
def test_the_provider_sees_one_shard(implementation, monkeypatch, kinds):
    seen = []
    monkeypatch.setattr(
        providers.CPU, "workspace_bytes", lambda call: seen.append(call.operands["input"].shape) or 0
    )
    x = jax.ShapeDtypeStruct((4, 6, 14), "float32", sharding=NamedSharding(make_mesh(kinds), BOTH))
    jax.jit(lambda x: ops.silu_and_mul(x)).lower(x).compile()
    assert seen == [(2, 3, 14)]


@on_cpu
@each_kind
def test_sharded_refs_change_in_place_eagerly(implementation, rng, kinds):
    call, mesh = CALLS["paged_append"], make_mesh(kinds)
    function, operands = call.on(implementation), call.draw(rng)
    placed = place(operands, call.specs, mesh)
    with jax.set_mesh(mesh):
        refs = {name: jax.new_ref(placed[name]) for name in call.written}
        results = [*function(placed | refs), *(ref[...] for ref in refs.values())]
    assert_sharded_as(results[1:], [STACKED_PAGES] * 2, mesh)
    assert_same_results(results, jax.jit(function)(operands))


@on_cpu
@each_kind
@pytest.mark.parametrize("name", ["rms_norm", "dense_decode"])
def test_vmap_over_sharded_operands_moves_nothing(implementation, rng, name, kinds):
    call, mesh, members = CALLS[name], make_mesh(kinds), [CALLS[name].draw(rng) for _ in range(2)]
    mapped = [operand for operand in members[0] if operand != "weight"]
    operands = members[0] | {operand: np.stack([member[operand] for member in members]) for operand in mapped}
    specs = call.specs | {operand: P("data", None, *call.specs[operand][1:]) for operand in mapped}
    function = jax.jit(
        jax.vmap(call.on(implementation), [{key: 0 if key in mapped else None for key in operands}])
    )
    placed = place(operands, specs, mesh)
    with jax.set_mesh(mesh):
        compiled = function.lower(placed).compile()
    assert not collectives(compiled)
    assert_same_results(compiled(placed), function(operands))


def mapped_over(mesh, call, implementation, **options):
    return jax.shard_map(
        call.on(implementation), mesh=mesh, in_specs=(call.specs,), out_specs=call.result_specs, **options
    )


@pytest.mark.parametrize("name", CALLS)
def test_results_vary_as_their_sources_do_under_shard_map(rng, name):
    call, found = CALLS[name], []

    def record(operands):
        found.extend(jax.typeof(result).manual_axis_type.varying for result in call.on(None)(operands))

    jax.eval_shape(
        jax.shard_map(record, mesh=make_mesh(AUTO), in_specs=(call.specs,), out_specs=None), call.draw(rng)
    )
    assert found == [set(spec) - {None} for spec in call.result_specs]


@pytest.mark.providers("cpu", "xla")
@pytest.mark.parametrize(
    ("name", "check_vma"),
    [
        ("dense_append_one_kv_head", True),
        ("packed_prefill", True),
        ("cache_write", False),
        ("sample", True),
    ],
)
def test_shard_map_moves_nothing(implementation, rng, name, check_vma):
    call, mesh, operands = CALLS[name], make_mesh(AUTO), CALLS[name].draw(rng)
    placed = place(operands, call.specs, mesh)
    compiled = jax.jit(mapped_over(mesh, call, implementation, check_vma=check_vma)).lower(placed).compile()
    assert not collectives(compiled)
    assert_same_results(compiled(placed), jax.jit(call.on(implementation))(operands))


@on_cpu
@each_kind
def test_shard_map_over_only_some_axes_is_right(implementation, rng, kinds):
    call, mesh, operands = CALLS["rms_norm"], make_mesh(kinds), CALLS["rms_norm"].draw(rng)
    specs = {"input": PACKED, "weight": WHOLE}
    function = jax.shard_map(
        call.on(implementation), in_specs=(specs,), out_specs=[PACKED], axis_names={"model"}
    )
    with jax.set_mesh(mesh):
        results = jax.jit(function)(place(operands, call.specs, mesh))
    assert_same_results(results, jax.jit(call.on(implementation))(operands))


@pytest.mark.providers("xla")
def test_replicated_queries_may_attend_to_each_devices_own_keys(implementation, normal):
    def loss(q, k):
        bounds = np.int32([0, 2])
        return ops.flash_attn_varlen_func(q, k, k, bounds, bounds, 2, 2, implementation=implementation).sum()

    def over_devices(q, k):
        summed = lambda q, k: jax.lax.psum(loss(q, k), "data")  # noqa: E731
        return jax.shard_map(summed, mesh=make_mesh(AUTO), in_specs=(WHOLE, ROWS), out_specs=WHOLE)(q, k)

    q, k = normal("float32", 2, 1, 4), normal("float32", 4, 1, 4)
    one_by_one = jax.jit(jax.value_and_grad(loss))
    halves = zip(one_by_one(q, k[:2]), one_by_one(q, k[2:]), strict=True)
    assert_same_results(jax.jit(jax.value_and_grad(over_devices))(q, k), [x + y for x, y in halves])


def gradient(function):
    def loss(floats, rest):
        return sum(jnp.sum(jnp.sin(result)) for result in function(floats | rest))

    def of(operands):
        floats = {name: x.astype("float32") for name, x in operands.items() if x.dtype == np.float16}
        return jax.tree.leaves(
            jax.grad(loss)(floats, {name: x for name, x in operands.items() if name not in floats})
        )

    return jax.jit(of)


@on_cpu
@pytest.mark.parametrize("name", ["fused_add_rms_norm", "linear", "rotary_one_key_head", "embedding"])
def test_gradients_are_the_same_over_a_mesh(implementation, rng, name):
    call, operands = CALLS[name], CALLS[name].draw(rng)
    expected = gradient(call.on(implementation))(operands)
    for kinds, function in [
        (EXPLICIT, call.on(implementation)),
        (AUTO, mapped_over(make_mesh(AUTO), call, implementation)),
    ]:
        with jax.set_mesh(mesh := make_mesh(kinds)):
            found = gradient(function)(place(operands, call.specs, mesh))
        assert_same_results(found, expected)


@pytest.mark.providers("cpu", "cuda")
@each_kind
def test_one_device_gets_the_bare_custom_call(implementation, rng, kinds):
    call, devices = CALLS["paged_append"], np.array([[jnp.zeros(()).device]])
    placed = place(
        call.draw(rng), call.specs, jax.sharding.Mesh(devices, ("data", "model"), axis_types=kinds)
    )
    text = jax.jit(call.on(implementation)).lower(placed).as_text()
    assert re.findall(r"%\S+ = (?!sdy.sharding_constraint)\S+\.(\w+(?: @\w+)?)", text) == [
        f"custom_call @infiniops_{implementation}_flash_attn_with_kvcache"
    ]
    assert text.count("output_operand_alias<") == 2


@on_cpu
def test_the_compilation_cache_can_tell_partitioned_calls_apart(implementation):
    """JAX may leave the address of the compiler's callback out of the key."""
    x = jax.ShapeDtypeStruct((4, 8), "float32", sharding=NamedSharding(make_mesh(AUTO), ROWS))
    texts = {
        re.sub(
            r'backend_config = "\d+"', "", jax.jit(lambda x, e=e: ops.rms_norm(x, None, e)).lower(x).as_text()
        )
        for e in (1e-5, 1e-6)
    }
    assert len(texts) == 2


@each_kind
def test_a_program_can_be_lowered_with_no_devices(kinds):
    mesh = jax.sharding.AbstractMesh((8, 4), ("data", "model"), axis_types=kinds)
    x = jax.ShapeDtypeStruct((8, 4, 6), "float32", sharding=NamedSharding(mesh, BOTH))
    exported = jax.export.export(
        jax.jit(partial(ops.silu_and_mul, implementation="xla")), platforms=["cpu", "tpu"]
    )(x)
    assert exported.nr_devices == 32


def test_an_exported_program_has_no_callback():
    x = jax.ShapeDtypeStruct((4, 6), "float32", sharding=NamedSharding(make_mesh(AUTO), ROWS))
    function = jax.jit(partial(ops.silu_and_mul, implementation="xla"))
    assert "CustomSPMDPartitioning" not in jax.export.export(function, platforms=["cpu"])(x).mlir_module()


def test_a_refusal_keeps_its_type_over_a_mesh():
    x = jax.device_put(np.ones((4, 8), np.float32), NamedSharding(make_mesh(AUTO), ROWS))
    with pytest.raises(RuntimeError, match=r"^silu_and_mul: the cuda provider cannot run this call"):
        ops.silu_and_mul(x, implementation="cuda")
