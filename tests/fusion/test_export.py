"""`jax.export` of a fused function, with symbolic shapes too."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import infiniops_jax as ops
from support import assert_close_to_plain

pytestmark = pytest.mark.providers("cpu", "cuda")
TABLE = np.arange(64, dtype=np.float32).reshape(8, 8)


def norm(x):
    return ops.rms_norm(x, None)


def exported(function, implementation, shape):
    names = "run", "rms_norm", "silu_and_mul", "argmax"
    checks = [export.DisabledSafetyCheck.custom_call(f"infiniops_{implementation}_{name}") for name in names]
    x = jax.ShapeDtypeStruct(export.symbolic_shape(shape), jnp.float32)
    return export.export(jax.jit(function), platforms=[implementation], disabled_checks=checks)(x)


def views(x):
    first, second = jnp.split(norm(x).reshape(-1, 2, 4), 2, axis=1)
    return ops.silu_and_mul(first[:, 0]), norm(second[-1:]), norm(x.reshape(1, -1)[:, :8])


FUNCTIONS = {
    "views": pytest.param(views, marks=pytest.mark.smoke),
    "scan": lambda x: jax.lax.scan(lambda x, _: (norm(norm(x)), None), x, length=2)[0],
    "size as a value": lambda x: norm(norm(x) + x.shape[0]),
    "elementwise": lambda x: norm(jax.checkpoint(lambda x: jax.nn.relu(norm(x)))(x) * norm(-norm(TABLE))[3]),
    "static run": lambda x: norm(x) + norm(norm(TABLE)[3]),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_symbolic_batch_size(implementation, normal, function):
    program = exported(ops.fuse(function), implementation, "batch, 8")
    for x in (normal("float32", 1, 8), normal("float32", 3, 8)):
        assert_close_to_plain(program.call(x), jax.jit(function)(x), implementation)


@pytest.mark.providers("cpu")
def test_greedy_decoding_of_a_symbolic_batch(implementation):
    function = ops.fuse(lambda x: (ops.argmax(x, -1), jax.nn.log_softmax(x).max(-1)))
    tokens, logprobs = exported(function, implementation, "batch, 2").call(
        np.log(np.float32([[1, 3], [4, 1]]))
    )
    assert tokens.tolist() == [1, 0]
    np.testing.assert_allclose(np.exp(logprobs), [3 / 4, 4 / 5], rtol=1e-6)


@pytest.mark.parametrize(("function", "shape"), [(views, "3, 8"), (FUNCTIONS["static run"], "batch, 8")])
def test_operators_of_static_shapes_still_make_one_call(implementation, function, shape):
    text = exported(ops.fuse(function), implementation, shape).mlir_module()
    assert text.count(f"@infiniops_{implementation}_run(") == 1


@pytest.mark.providers("cpu")
def test_only_the_platforms_with_kernels_get_elementwise_programs(implementation, normal):
    def function(x):
        return norm(jax.nn.relu(norm(x)) * x)

    x, checks = normal("float32", 3, 8), [export.DisabledSafetyCheck.custom_call("infiniops_cpu_run")]
    program = export.export(jax.jit(ops.fuse(function)), platforms=["tpu", "cpu"], disabled_checks=checks)(x)
    text = program.mlir_module()
    assert (text.count('operator = "elementwise"'), text.count("stablehlo.maximum")) == (1, 1)
    assert_close_to_plain(program.call(x), function(x), implementation)
