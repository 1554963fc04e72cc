"""x64, `disable_jit`, and several Python threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import CALLS, assert_same_results
from jax.extend.core import jaxprs_in_params

import infiniops_jax as ops


def with_int64(operands):
    return {name: x.astype(np.int64) if x.dtype == np.int32 else x for name, x in operands.items()}


@pytest.mark.providers("xla")
@pytest.mark.parametrize("name", CALLS)
def test_the_definitions_keep_their_dtypes_under_x64(implementation, rng, name):
    with jax.enable_x64():
        traced = jax.jit(CALLS[name].on(implementation)).trace(with_int64(CALLS[name].draw(rng)))
        assert "xf64>" not in traced.lower().as_text()  # Lowering checks the types of the results.


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("name", CALLS)
def test_x64_changes_only_the_dtype_of_indices(implementation, rng, name):
    function, operands = CALLS[name].on(implementation), CALLS[name].draw(rng)
    expected = jax.device_get(jax.jit(function)(operands))
    with jax.enable_x64():
        results = jax.jit(function)(with_int64(operands))
    indices = np.int32 if name == "topk_softmax" else np.int64  # As in vLLM, its ids are always int32.
    assert_same_results(results, [x.astype(indices) if x.dtype == np.int32 else x for x in expected])


def all_equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from all_equations(inner)


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(
    "name", ["cache_write", "paged_append", "dense_decode", "packed_prefill", "paged_prefill"]
)
def test_vmap_gives_kernels_int32_under_x64(implementation, rng, name):
    operands = with_int64(CALLS[name].draw(rng))
    common = {"layer", "rotary_cos", "rotary_sin", "k_scale", "v_scale"}
    common |= {"k_cache", "v_cache"} - set(CALLS[name].written)
    shared = {key: operands.pop(key) for key in common & set(operands)}
    with jax.enable_x64():
        mapped = jax.vmap(lambda x: CALLS[name].on(implementation)(x | shared))
        jaxpr = jax.make_jaxpr(mapped)(jax.tree.map(lambda x: np.stack([x, x]), operands))
    (call,) = (
        equation for equation in all_equations(jaxpr) if equation.primitive.name.startswith("infiniops")
    )
    assert {x.aval.dtype for x in call.invars if x.aval.dtype.kind == "i"} == {np.dtype(np.int32)}


def test_python_scalars_and_huge_indices_under_x64(implementation):
    with jax.enable_x64():
        ones = jnp.ones((1, 2), "bfloat16")
        y = jax.jit(lambda c: ops.gemm(ones, ones, c, trans_b=True, implementation=implementation))(0.5)
        assert (y.dtype, y.tolist()) == (ones.dtype, [[2.5]])
        rows = jax.jit(lambda ids: ops.embedding(ids, ones, implementation=implementation))(
            np.array([2**32, 0])
        )
        assert jnp.isnan(rows).tolist() == [[True, True], [False, False]]


@pytest.mark.providers("cpu", "cuda")
def test_transformations_work_with_jit_disabled(implementation):
    def norms(weights):
        return jax.vmap(
            lambda w: ops.rms_norm(jnp.array([2.0, -2.0]), w, 0.0, implementation=implementation)
        )(weights)

    with jax.disable_jit():
        gradient = jax.grad(lambda weights: norms(weights).sum())(jnp.ones((2, 2)))
    np.testing.assert_allclose(gradient, [[1, -1], [1, -1]], rtol=2e-6)


@pytest.mark.providers("cpu", "cuda")
def test_threads_trace_compile_and_run_at_once(implementation, rng):
    call, device, threads = CALLS["paged_append"], jnp.zeros(()).device, 4
    # No other test has this scale, so the threads race to compile it.
    function = lambda x: call.on(implementation)(x | {"softmax_scale": 0.4321})  # noqa: E731
    work, start = [call.draw(rng) for _ in range(threads)], threading.Barrier(threads)

    def decode(operands):
        with jax.default_device(device):
            refs = {name: jax.new_ref(jnp.array(operands[name])) for name in call.written}
            start.wait(60)
            outs = [function(operands | refs)[0] for _ in range(20)]
            return [[out, *(ref[...] for ref in refs.values())] for out in outs]

    with ThreadPoolExecutor(threads) as pool:
        for operands, runs in zip(work, pool.map(decode, work), strict=True):
            expected = function(operands)
            for results in runs:
                assert_same_results(results, expected)
