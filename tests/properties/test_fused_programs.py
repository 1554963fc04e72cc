"""Random programs give the same with `fuse` as without it."""

import os
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from support import assert_close_to_plain, assert_rounded, assert_same_bits, in_float64
from support.expressions import draw_inputs, evaluate
from support.hlo import runs_of
from support.programs import ACTIVATIONS, Program

pytestmark = pytest.mark.providers("cpu", "cuda")

PROGRAMS = 60 * int(os.environ.get("INFINIOPS_TEST_ROUNDS", 1))
SEEDS = [pytest.param(seed, marks=[pytest.mark.smoke] * (seed < 4)) for seed in range(PROGRAMS)]
# Or XLA may skip a cast to 16 bits, in the plain program and after a run.
jit = partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})


@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_gives_the_same_and_changes_only_what_it_was_given_to_change(implementation, seed):
    program = Program(seed, ops)
    function = partial(program, ops)
    expected_outputs, *_, expected_caches = jax.device_get(jit(function)(program.inputs, program.caches))

    way = ("kept", "donated", "Refs")[seed % 3]
    inputs, caches = jax.tree.map(jnp.array, (program.inputs, program.caches))
    caches = list(map(jax.new_ref, caches)) if way == "Refs" else caches
    addresses = [cache.unsafe_buffer_pointer() for cache in caches]
    fused = jit(ops.fuse(function), donate_argnums=(1,) if way == "donated" else ())
    outputs, searches, activations, new_caches = fused(inputs, caches)

    if way == "Refs":
        assert [cache.unsafe_buffer_pointer() for cache in caches] == addresses
        new_caches = [cache[...] for cache in caches]
    elif way == "donated":
        assert [cache.unsafe_buffer_pointer() for cache in new_caches] == addresses
    else:
        jax.tree.map(assert_same_bits, jax.device_get(caches), program.caches)
    jax.tree.map(assert_same_bits, jax.device_get(inputs), program.inputs)
    assert_close_to_plain([outputs, new_caches], [expected_outputs, expected_caches], implementation)
    for logits, indices, logprobs in jax.device_get(searches):
        np.testing.assert_array_equal(indices, logits.argmax(-1))
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
        np.testing.assert_allclose(logprobs, -np.log(np.exp(shifted).sum(-1)), atol=2e-6, rtol=2e-6)
    for name, pairs in jax.device_get(activations).items():
        for x, result in pairs:
            assert_rounded(result, in_float64(ACTIVATIONS[name])(x), x.dtype, abs(x.astype(np.float64)))


@pytest.mark.parametrize("seed", SEEDS)
def test_an_elementwise_expression_gives_what_numpy_does(implementation, seed):
    def between_copies(inputs):
        results = evaluate(seed, jnp, [ops.copy(x, x) for x in inputs])
        return [ops.copy(result, result) for result in results]

    inputs = draw_inputs(seed)
    lowered = jax.jit(ops.fuse(between_copies)).lower(inputs)
    assert len(runs_of(lowered)) == 1
    with np.errstate(all="ignore"):
        expected = evaluate(seed, np, inputs)
    for pair in zip(jax.device_get(lowered.compile()(inputs)), expected, strict=True):
        assert pair[0].dtype == pair[1].dtype
        np.testing.assert_array_equal(*(np.asarray(each, np.float32) for each in pair), strict=True)


def test_the_programs_have_long_runs_short_ones_and_every_fold(implementation):
    lengths, folds, operators = [], set(), set()
    for seed in range(30):
        program = Program(seed, ops)
        for run in runs_of(jax.jit(ops.fuse(partial(program, ops))).lower(program.inputs, program.caches)):
            lengths.append(len(run))
            operators |= {step.operator for step in run}
            folds |= {(a.operator, b.operator) for a, b in pairwise(run) if a.folds}
    assert (min(lengths), max(lengths) > 12) == (1, True)
    assert "elementwise" in operators
    assert folds == {
        ("rms_norm", "gemm"),
        ("fused_add_rms_norm", "gemm"),
        ("gemm", "silu_and_mul"),
        ("gemm", "gelu_and_mul"),
        ("gemm", "gelu_tanh_and_mul"),
        ("rms_norm", "rms_norm"),
        ("rms_norm", "rotary_embedding"),
        ("rotary_embedding", "flash_attn_with_kvcache"),
        ("rotary_embedding", "reshape_and_cache_flash"),
        ("rms_norm", "fused_add_rms_norm"),
    }
