"""`jax.Ref` operands, against the same calls on arrays."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import CALLS, assert_same_results

import infiniops_jax as ops
from support import assert_same_bits
from support.hlo import makers_of

native = pytest.mark.providers("cpu", "cuda")


def new_refs(operands, names):
    return {name: jax.new_ref(jnp.array(operands[name])) for name in names}


@native
@pytest.mark.parametrize("name", CALLS)
def test_every_operand_may_be_a_ref(implementation, rng, name):
    call, operands = CALLS[name], CALLS[name].draw(rng)
    function, refs = call.on(implementation), new_refs(operands, operands)
    addresses = [refs[written].unsafe_buffer_pointer() for written in call.written]
    outputs = function(refs)
    assert [refs[written].unsafe_buffer_pointer() for written in call.written] == addresses
    after = {operand: jax.freeze(ref) for operand, ref in refs.items()}
    assert_same_results([*outputs, *map(after.pop, call.written)], jax.jit(function)(operands))
    for operand, value in after.items():
        assert_same_bits(value, operands[operand])


@pytest.mark.parametrize("name", CALLS)
def test_every_operand_may_be_a_view(rng, name):
    call, operands = CALLS[name], CALLS[name].draw(rng)

    def on_views(operands):
        return call.on(None)({name: jax.new_ref(x[None]).at[0] for name, x in operands.items()})

    assert len(jax.eval_shape(on_views, operands)) == len(call.outputs)


@native
@pytest.mark.parametrize("name", ["fused_add_rms_norm", "copy", "rotary", "cache_write"])
def test_the_result_is_none_if_nothing_is_left(implementation, rng, name):
    call, operands = CALLS[name], CALLS[name].draw(rng)
    refs = new_refs(operands, call.written)
    assert call.operator(**operands | refs, **call.options, implementation=implementation) is None


@pytest.mark.parametrize("name", ["embedding_max_norm", "paged_append"])
def test_a_lone_output_is_not_in_a_tuple(rng, name):
    call, operands = CALLS[name], CALLS[name].draw(rng)
    out = jax.eval_shape(lambda x: call.operator(**x | new_refs(x, call.written), **call.options), operands)
    assert isinstance(out, jax.ShapeDtypeStruct)


@native
def test_a_scan_appends_to_refs_without_copying_them(implementation, rng):
    call, operands = CALLS["paged_append"], CALLS["paged_append"].draw(rng)
    function, refs = call.on(implementation), new_refs(operands, call.written)
    rest = {name: value for name, value in operands.items() if name not in refs}
    lengths = np.int32([[0, 4], [2, 6], [4, 8]])

    def decode(refs):
        return jax.lax.scan(
            lambda _, at: (None, function(rest | refs | {"cache_seqlens": at})[0]), None, lengths
        )[1]

    addresses = [ref.unsafe_buffer_pointer() for ref in refs.values()]
    compiled = jax.jit(decode).lower(refs).compile()
    outs, expected = compiled(refs), []
    for at in lengths:
        out, operands["k_cache"], operands["v_cache"] = function(operands | {"cache_seqlens": at})
        expected.append(out)
    assert_same_results(
        [outs, *(ref[...] for ref in refs.values())], [np.stack(expected), *map(operands.get, refs)]
    )
    assert [ref.unsafe_buffer_pointer() for ref in refs.values()] == addresses
    assert not makers_of(compiled, [operands["k_cache"].shape, operands["k_cache"].shape[1:]])


@native
def test_reading_ref_caches_copies_nothing(implementation, rng):
    operands = CALLS["dense_decode"].draw(rng)
    operands |= new_refs(operands, ["k_cache", "v_cache"])
    compiled = jax.jit(CALLS["dense_decode"].on(implementation)).lower(operands).compile()
    assert not makers_of(compiled, [operands["k_cache"].shape])


@native
def test_an_eager_call_on_refs_is_one_program(implementation, normal, caplog):
    """A program of its own for a `get` or a `swap` would copy the cache."""
    caches = [jax.new_ref(jnp.zeros((37, 3, 1, 8), "float16")) for _ in "kv"]
    key = normal("float16", 1, 1, 8)
    with jax.log_compiles():
        ops.reshape_and_cache_flash(key, key, *caches, np.int32([4]), implementation=implementation)
    assert sum(line.startswith("Compiling") and "[37,3,1,8]" in line for line in caplog.messages) == 1


def test_copy_writes_into_views(implementation, normal):
    gate, up = normal("float32", 3, 5), normal("float16", 5)

    @jax.jit
    def join(ref):
        assert ops.copy(gate, ref.at[..., :5], implementation=implementation) is None
        ops.copy(up, ref.at[..., 5:10], implementation=implementation)

    ref = jax.new_ref(jnp.ones((3, 12)))
    join(ref)
    assert_same_bits(ref[...], np.concatenate([gate, np.tile(up, (3, 1)), np.ones((3, 2), np.float32)], -1))


@native
def test_rotary_rotates_two_views_of_one_ref(implementation, normal):
    qkv, table, positions = normal("float16", 3, 32), normal("float32", 5, 8), np.int32([4, 0, 2])
    rotate = partial(ops.rotary_embedding, head_size=8, cos_sin_cache=table, is_neox=True)
    rotate = partial(rotate, positions, implementation=implementation)
    ref = jax.new_ref(jnp.array(qkv))
    jax.jit(lambda ref: rotate(ref.at[:, :16], ref.at[:, 16:24]))(ref)
    assert_same_results([ref[...]], [np.concatenate([*rotate(qkv[:, :16], qkv[:, 16:24]), qkv[:, 24:]], -1)])


def test_one_ref_may_be_read_twice(implementation):
    ref = jax.new_ref(jnp.array([[1.0, 2.0], [3.0, 4.0]]))
    assert ops.gemm(ref, ref, implementation=implementation).tolist() == [[7, 10], [15, 22]]


def test_refs_work_with_jit_disabled(implementation):
    ref = jax.new_ref(jnp.zeros(2))
    with jax.disable_jit():
        ops.copy(3, ref, implementation=implementation)
    assert ref[...].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda x: {"v_cache": x["v_cache"][...]},
            TypeError,
            "a Ref for `k_cache` and an array for `v_cache`",
        ),
        (lambda x: {"v_cache": x["k_cache"]}, ValueError, "must be different Refs"),
        (lambda x: {"layer": 2}, ValueError, "`layer` must be from 0 to 1, got 2"),
        (lambda x: {"layer": jax.new_ref(jnp.int32(5))}, ValueError, "`layer` must be from 0 to 1, got 5"),
        (lambda x: {"implementation": "cuda"}, RuntimeError, "cannot run this call"),
    ],
    ids=["mixed", "same", "bad index", "bad index in a ref", "refused at lowering"],
)
def test_an_error_leaves_the_refs_as_they_were(rng, change, error, message):
    call, operands = CALLS["paged_append"], CALLS["paged_append"].draw(rng)
    with jax.default_device(jax.devices("cpu")[0]):
        refs = new_refs(operands, call.written)
        with pytest.raises(error, match=message):
            call.operator(**operands | refs | change(refs))
    for name, ref in refs.items():
        assert_same_bits(ref[...], operands[name])


def test_a_call_is_one_equation_between_gets_and_swaps(rng):
    call, operands = CALLS["fused_add_rms_norm"], CALLS["fused_add_rms_norm"].draw(rng)
    on_refs = jax.make_jaxpr(call.on(None))(operands | new_refs(operands, call.written))
    names = [equation.primitive.name for equation in on_refs.eqns]
    assert names == ["get", "get", "infiniops_fused_add_rms_norm", "swap", "swap"]


@pytest.mark.parametrize("name", CALLS)
def test_arrays_bring_no_effect(rng, name):
    assert not jax.make_jaxpr(CALLS[name].on(None))(CALLS[name].draw(rng)).effects
