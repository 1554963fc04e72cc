"""A fused function updates Flax NNX state as the plain one does."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from support.hlo import custom_calls, makers_of

# Flax uses JAX's private names, so it may not import for a while after a release of JAX.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
errors = pytest.importorskip("flax.errors")

pytestmark = pytest.mark.providers("cpu", "cuda")
SHAPE = (1, 5, 1, 8)


class Attention(nnx.Module):
    def __init__(self):
        self.k, self.v = (nnx.Cache(jnp.zeros(SHAPE, "float16")) for _ in "kv")
        self.length = nnx.Cache(jnp.zeros(1, "int32"))

    def __call__(self, x):
        q = ops.rms_norm(x, None)
        out, self.k[...], self.v[...] = ops.flash_attn_with_kvcache(
            q, self.k[...], self.v[...], x, x, cache_seqlens=self.length[...]
        )
        self.length[...] += 1
        return out

    decorated = ops.fuse(__call__)


def step(model, x):
    return model(x)


def token(value):
    return jnp.full((1, 1, 1, 8), value, "float16")


CALLERS = {
    "jit": pytest.param(lambda model: partial(nnx.jit(ops.fuse(step)), model), marks=pytest.mark.smoke),
    "eager": lambda model: partial(ops.fuse(step), model),
    "jit inside": lambda model: partial(ops.fuse(nnx.jit(step, donate_argnums=0)), model),
    "twice": lambda model: partial(ops.fuse(ops.fuse(step)), model),
    "decorator": lambda model: model.decorated,
    "decorator in jit": lambda model: partial(nnx.jit(Attention.decorated), model),
    "module": ops.fuse,
    "bound method": lambda model: ops.fuse(model.__call__),
    "partial": lambda model: ops.fuse(partial(step, model)),
}


@pytest.mark.parametrize("caller", CALLERS.values(), ids=CALLERS)
def test_the_cache_is_written(implementation, caller):
    model = Attention()
    keys, call = model.k, caller(model)
    assert [call(token(value))[0, 0, 0, 0] for value in (2, 2)] == [2, 2]
    call(token(3))
    assert model.k is keys
    assert model.k[0, :, 0, 0].tolist() == model.v[0, :, 0, 7].tolist() == [2, 2, 3, 0, 0]
    assert model.length[...].tolist() == [3]


def test_a_donated_cache_is_not_copied(implementation):
    model, fused = Attention(), nnx.jit(ops.fuse(step), donate_argnums=0)
    compiled = fused.lower(model, token(1)).compile()
    assert custom_calls(compiled) == {f"infiniops_{implementation}_run": 1}
    assert not makers_of(compiled, [SHAPE])
    address = model.k[...].unsafe_buffer_pointer()
    fused(model, token(1))
    assert (model.k[...].unsafe_buffer_pointer(), model.k[0, 0, 0, 0]) == (address, 1)


class Counter(nnx.Module):
    def __init__(self, count):
        self.count = count


class GraphOnlyCounter(nnx.Module, pytree=False):
    def __init__(self, count):
        self.count, self.cycle = count, [self]


@pytest.mark.parametrize("kind", [Counter, GraphOnlyCounter])
@pytest.mark.parametrize("options", [{}, {"ref": True}], ids=str)
def test_a_shared_variable_stays_one(implementation, kind, options):
    @ops.fuse
    def function(first, others):
        first.count[...] += 1
        others["second"].count[...] *= 10
        return first, first.count[...]

    count = nnx.Variable(jnp.array(1), **options)
    first, second = kind(count), kind(count)
    returned, seen = function(first, {"second": second})
    assert returned is first
    assert first.count is second.count is count
    assert count[...] == seen == 20


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit])
def test_rngs_move_on(implementation, wrap):
    rngs, twin, draw = nnx.Rngs(0), nnx.Rngs(0), wrap(ops.fuse(lambda rngs: jax.random.bits(rngs())))
    assert [draw(rngs), draw(rngs)] == [jax.random.bits(twin()), jax.random.bits(twin())]
    assert rngs.default.count[...] == 2


def test_attributes_come_and_go(implementation):
    @ops.fuse
    def function(model):
        model.doubled = nnx.Intermediate(2 * model.count[...])
        model.count.set_metadata(seen=True)
        model.inner, model.name = Counter(model.count), "new"
        del model.count

    count = nnx.Variable(jnp.array(4))
    function(model := Counter(count))
    assert (model.name, count.seen, hasattr(model, "count")) == ("new", True, False)
    assert model.inner.count is count
    assert jax.tree.leaves(model) == [8, 4]
    model.doubled[...] = 0  # Flax refuses that for a Variable of a finished trace.


def test_a_gradient_comes_with_the_updates(implementation):
    def loss(model):
        model.calls[...] += 1
        return ops.silu_and_mul(model.count[...]).sum()

    model = Counter(nnx.Param(jnp.array([0.0, 6.0])))
    model.calls = nnx.BatchStat(jnp.array(0))
    np.testing.assert_allclose(nnx.grad(ops.fuse(loss))(model).count[...], [3, 0])
    assert model.calls[...] == 1


def test_a_module_of_another_trace_can_be_read_and_not_written(implementation):
    model = Attention()
    assert jax.jit(lambda: ops.fuse(lambda model: model.length[...] + 1)(model))() == 1
    for function in (ops.fuse(lambda x: model(x)), jax.jit(lambda x: ops.fuse(step)(model, x))):
        with pytest.raises(errors.TraceContextError):
            function(token(1))
    assert (model.length[...], model.k[...].any()) == (0, False)
