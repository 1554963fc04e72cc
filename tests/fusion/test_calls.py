"""What runs compile to, and how a fused function behaves when it is called."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from support import assert_close_to_plain, assert_same_bits
from support.hlo import custom_calls, makers_of, runs_of

pytestmark = pytest.mark.providers("cpu", "cuda")


def operators(function, *arguments):
    return [[step.operator for step in run] for run in runs_of(jax.jit(ops.fuse(function)).lower(*arguments))]


def mlp(x, up, down):
    return ops.gemm(ops.silu_and_mul(ops.gemm(ops.rms_norm(x, None), up)), down)


@pytest.fixture
def arguments(normal):
    return [jnp.asarray(normal("float16", *shape) / 4) for shape in [(3, 32), (32, 96), (48, 32)]]


def test_a_run_is_one_custom_call_whose_scratch_does_not_grow_with_its_length(implementation, arguments):
    def compiled(layers):
        def model(x, up, down):
            for _ in range(layers):
                x = mlp(x, up, down)
            return x

        return jax.jit(ops.fuse(model)).lower(*arguments).compile()

    short, long = compiled(3), compiled(30)
    assert custom_calls(long) == {f"infiniops_{implementation}_run": 1}
    assert short.memory_analysis().temp_size_in_bytes == long.memory_analysis().temp_size_in_bytes


def test_only_a_view_that_no_kernel_takes_is_copied(implementation, normal):
    x = normal("float16", 4, 6, 16)
    assert operators(lambda x: ops.rms_norm(x[1:, ::2, 3:], None), x) == [["rms_norm"]]
    assert operators(lambda x: ops.rms_norm(x[..., ::2], None), x) == [["copy", "rms_norm"]]
    assert operators(lambda x: ops.rms_norm(x[..., :8].reshape(4, 48), None), x) == [["copy", "rms_norm"]]


def test_a_call_with_no_entry_cuts_the_run_and_the_log_says_why(implementation, normal, caplog):
    def function(x):
        return ops.rms_norm(ops.silu_and_mul(ops.rms_norm(x, None), implementation="xla"), None)

    with caplog.at_level(logging.DEBUG, "infiniops_jax"):
        assert operators(function, normal("float16", 2, 8)) == [["rms_norm"], ["rms_norm"]]
    assert "fuse: `silu_and_mul` has a call of its own: the xla provider has no runs" in caplog.text
    assert "fuse: a custom call of 1 rms_norm ends at `silu_and_mul`" in caplog.text


@pytest.mark.providers("cuda")
def test_a_gemm_of_many_rows_cuts_the_run_except_on_hopper(on_hopper, arguments):
    x, *weights = arguments
    whole, cut = [["rms_norm", "gemm", "silu_and_mul", "gemm"]], [["rms_norm"], ["silu_and_mul"]]
    assert operators(mlp, jnp.tile(x[0], (64, 1)), *weights) == whole
    assert operators(mlp, jnp.tile(x[0], (65, 1)), *weights) == (whole if on_hopper else cut)


def test_a_named_provider_still_runs_or_raises(implementation):
    with pytest.raises(RuntimeError, match=r"silu_and_mul: the .* provider cannot run this call"):
        ops.fuse(lambda x: ops.silu_and_mul(x, implementation=implementation))(jnp.ones((2,) * 9))


def test_outside_jit_it_compiles_once_and_never_goes_stale(implementation, arguments, caplog):
    class TinyModel:
        @ops.fuse
        def __call__(self, x):
            return mlp(x * self.factor, self.up, self.down)

    model, module = TinyModel(), providers.PROVIDERS[implementation].module
    x, model.up, model.down = arguments
    model.factor = 1
    model(x)
    model.down, calls = -model.down, module.handler_calls()
    with jax.log_compiles():
        out = jax.block_until_ready(model(x))
    assert "Compiling" not in caplog.text
    assert module.handler_calls() - calls <= 1
    assert_close_to_plain(out, mlp(x, model.up, model.down), implementation)
    model.factor = 0
    assert not model(x).any()


def write(cache, key):
    return ops.copy(ops.rms_norm(key, None), cache)


@pytest.mark.smoke
def test_outside_jit_a_ref_and_a_donated_array_change_in_place(implementation, normal):
    key = normal("float16", 8)
    ref, array = jax.new_ref(jnp.zeros((99, 8), "float16")), jnp.zeros((99, 8), "float16")
    addresses = [each.unsafe_buffer_pointer() for each in (ref, array)]
    assert ops.fuse(write)(ref, key) is None
    array = ops.fuse(jax.jit(write, donate_argnums=0))(array, key)
    assert [each.unsafe_buffer_pointer() for each in (ref, array)] == addresses
    for each in (ref[...], array):
        assert_same_bits(np.asarray(each)[98], np.asarray(ops.rms_norm(key, None)))


def test_a_scan_over_stacked_layers_copies_no_cache_or_weight(implementation, normal):
    def model(x, weights, caches):
        def layer(carry, index):
            x, residual, caches = carry
            x, residual = ops.fused_add_rms_norm(x, residual, None)
            q, k, v = jnp.split(ops.gemm(x, weights, layer=index).reshape(2, 1, 3, 32), 3, axis=2)
            out, *caches = ops.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=5, layer=index)
            return (out.reshape(2, 32), residual, caches), None

        return jax.lax.scan(layer, (x, x, caches), jnp.arange(3))[0]

    caches = [normal("float16", 3, 2, 70, 1, 32) for _ in "kv"]
    arguments = normal("float16", 2, 32), normal("float16", 3, 32, 96) / 6, caches
    fused = jax.jit(ops.fuse(model), donate_argnums=2).lower(*arguments).compile()
    assert custom_calls(fused) == {f"infiniops_{implementation}_run": 1}
    assert not makers_of(fused, [caches[0].shape, (3, 32, 96), (32, 96)])
    assert_close_to_plain(fused(*jax.tree.map(jnp.array, arguments)), model(*arguments), implementation)


@pytest.mark.parametrize(
    "twins",
    [
        lambda x: (-x, -x),
        lambda x: (y := -x, jax.lax.optimization_barrier(y)),
        lambda x: (y := -x, y.T.T),
        lambda x: (x, +x * 1),
    ],
)
def test_two_operands_that_the_compiler_merges_stay_apart(implementation, normal, twins):
    def function(x, key):
        written, read = twins(x)
        return write(written, key), ops.rms_norm(read, None)

    x, key = normal("float32", 5, 8), normal("float32", 8)
    fused = jax.jit(ops.fuse(function), donate_argnums=0)
    assert_close_to_plain(fused(jnp.array(x), key), function(x, key), implementation)


def test_vmap_and_grad_give_what_the_plain_function_does(implementation, arguments, normal):
    x, up, down = arguments
    cache = normal("float16", 1, 9, 1, 8)

    def function(x, up):
        unmoved = ops.flash_attn_with_kvcache(ops.rms_norm(cache[:, :1], None), cache, cache)
        return mlp(x.reshape(1, -1, 32)[0], up, down)[..., :8] + unmoved[0, 0], unmoved

    for transform in (
        lambda f: jax.vmap(f, (0, None), (0, None)),
        lambda f: jax.grad(lambda *given: f(*given)[0].sum(dtype="float32"), (0, 1)),
    ):
        assert_close_to_plain(
            transform(ops.fuse(function))(x, up), transform(function)(x, up), implementation
        )


@pytest.mark.smoke
@pytest.mark.providers("cpu")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharded_operands_outside_shard_map_run_one_by_one(implementation, arguments, kind, caplog):
    mesh = jax.make_mesh(
        (3,), ("rows",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")[:3]
    )
    x, *weights = jax.device_get(arguments)
    with jax.set_mesh(mesh), caplog.at_level(logging.DEBUG, "infiniops_jax"):
        out = jax.jit(ops.fuse(mlp))(jax.device_put(x, jax.P("rows")), *weights)
    assert out.sharding.spec[0] == "rows"
    assert "fuse: `gemm` has a call of its own: it runs on several devices" in caplog.text
    assert_close_to_plain(out, mlp(x, *weights), implementation)


def gated(x, weight, mask):
    y = ops.rms_norm(x, None)
    return ops.rms_norm(jnp.where(mask, jax.nn.relu(y * weight), 0), None)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_elementwise_work_on_sharded_arrays_is_xlas(implementation, normal, kind):
    types = (getattr(jax.sharding.AxisType, kind),)
    x, weight, mask = normal("float32", 6, 8), normal("float32", 8), normal("float32", 6, 1) > 0
    with jax.set_mesh(jax.make_mesh((3,), ("rows",), types, devices=jax.devices("cpu")[:3])):
        arguments = jax.device_put([x, weight, mask], [jax.P("rows"), jax.P(), jax.P("rows")])
        lowered = jax.jit(ops.fuse(gated)).lower(*arguments)
        out = lowered.compile()(*arguments)
    assert (runs_of(lowered), out.sharding.spec[0]) == ([], "rows")
    assert_close_to_plain(out, gated(x, weight, mask), implementation)


@pytest.mark.providers("cpu")
def test_in_shard_map_values_that_vary_and_values_that_do_not_share_a_run(implementation, normal):
    @jax.checkpoint
    def on_shard(x, weight, mask):
        shared = ops.rms_norm(weight, None)
        out = gated(x, shared, mask)
        return ops.rms_norm(jax.lax.psum(out, "rows") * shared, None), jnp.sin(shared) * shared

    mesh = jax.make_mesh((3,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:3])
    function = jax.shard_map(
        on_shard, mesh=mesh, in_specs=(jax.P("rows"), jax.P(), jax.P("rows")), out_specs=jax.P()
    )
    arguments = normal("float32", 6, 8), normal("float32", 8), normal("float32", 6, 1) > 0
    assert operators(function, *arguments) == [
        ["rms_norm", "rms_norm", "elementwise", "rms_norm"],
        ["rms_norm"],
    ]
    assert_close_to_plain(jax.jit(ops.fuse(function))(*arguments), jax.jit(function)(*arguments), "cpu")


def test_elementwise_work_beside_a_call_with_no_entry_is_xlas(implementation, normal):
    def function(x):
        return ops.rms_norm(-ops.rms_norm(-ops.rms_norm(x, None), None, implementation="xla"), None)

    assert operators(function, normal("float16", 2, 8)) == [["rms_norm"], ["rms_norm"]]


def test_elementwise_work_between_writes_of_a_ref_keeps_it_in_place(implementation, normal):
    def function(x, ref):
        ops.copy(x, ref)
        ref[...] = ref[...] * 2
        ops.copy(ref[...] + x, ref)
        ref[...] = -ref[...]

    x, ref = normal("float32", 5, 8), jax.new_ref(jnp.zeros((5, 8)))
    address = ref.unsafe_buffer_pointer()
    assert operators(function, x, ref) == [["copy", "elementwise", "copy"]]
    ops.fuse(function)(x, ref)
    assert ref.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(ref[...], -3 * x)


def test_a_checkpoint_may_hold_anything(implementation, normal):
    @jax.checkpoint
    def block(x, key):
        x = jnp.where(jax.random.bernoulli(key, 0.5, x.shape), ops.rms_norm(x, None), 0)
        x = jax.lax.scan(lambda x, _: (ops.rms_norm(-ops.rms_norm(x, None), None), None), x, length=2)[0]
        return jax.pure_callback(np.negative, x, ops.rms_norm(x, np.arange(8, dtype="float32")))

    def function(x, key):
        return ops.rms_norm(block(ops.rms_norm(x, None), key), None)

    arguments = normal("float32", 3, 8), jax.random.key(0)
    assert ["rms_norm", "elementwise", "rms_norm"] in operators(function, *arguments)
    assert_close_to_plain(ops.fuse(function)(*arguments), jax.jit(function)(*arguments), implementation)


def test_empty_arrays_and_x64(implementation, arguments):
    x, up, down = arguments
    assert ops.fuse(lambda x: mlp(x[:0], up, down))(x).shape == (0, 32)
    with jax.enable_x64():
        indices = ops.fuse(lambda x: ops.argmax(ops.rms_norm(x, None), -1))(x)
    assert (indices.dtype, indices.tolist()) == (np.int64, np.asarray(x).argmax(-1).tolist())


def test_x64_constants_leave_elementwise_work_in_the_run(implementation, normal):
    arguments = normal("float16", 3, 8), normal("float16", 8), normal("float16", 3, 1) > 0
    with jax.enable_x64():
        assert operators(gated, *arguments) == [["rms_norm", "elementwise", "rms_norm"]]
        assert_close_to_plain(ops.fuse(gated)(*arguments), gated(*arguments), implementation)
