"""The decode step that `LLM` runs: what is in it, what it copies, and how it is replayed."""

from functools import partial

import jax
import numpy as np
import pytest

from infiniops_jax import providers
from infiniops_jax.llama import LLM, steps
from infiniops_jax.llama.batching import Batch, Request
from support.checkpoints import QWEN3, reference_logprobs, write_checkpoint
from support.hlo import custom_calls, makers_of

pytestmark = pytest.mark.providers("cpu", "cuda")

LAYERS = 3


def start(folder, implementation, prompts):
    """The engine, and its state once the prompts are cached."""
    engine = LLM(folder, implementation=implementation)._engine
    batch = Batch([Request(prompt, 40) for prompt in prompts], engine.page_size)
    state = engine.new_state(batch)
    for chunk in batch.chunks(2048):
        state = engine.compiled(steps.prefill, state, chunk)(engine._weights, state, chunk)
    return engine, state


@pytest.mark.parametrize("changes", [{"head_dim": 64}, QWEN3], ids=["llama", "qwen3"])
@pytest.mark.parametrize("batch", [1, 2])
def test_it_is_the_diagram_and_copies_no_cache_or_weight(implementation, tmp_path, changes, batch):
    folder = write_checkpoint(tmp_path, "bfloat16", num_hidden_layers=LAYERS, **changes)
    engine, state = start(folder, implementation, [[1, 2, 3]] * batch)
    decode = engine.compiled(steps.decode, state)

    diagram = {
        "embedding": 1,
        "rms_norm": 1 + (2 * LAYERS if changes is QWEN3 else 0),
        "fused_add_rms_norm": 2 * LAYERS,
        "gemm": 4 * LAYERS + 1,
        "rotary_embedding": LAYERS,
        "flash_attn_with_kvcache": LAYERS,
        "silu_and_mul": LAYERS,
        "argmax": 1,
    }
    assert custom_calls(decode) == {f"infiniops_{implementation}_{name}": n for name, n in diagram.items()}

    caches = jax.tree.leaves(state.caches)
    matrices = [array for array in jax.tree.leaves(engine._weights) if array.ndim == 2]
    assert not makers_of(decode, [array.shape for array in caches + matrices])
    memory = decode.memory_analysis()
    assert memory.alias_size_in_bytes >= sum(cache.nbytes for cache in caches)
    assert memory.temp_size_in_bytes < caches[0].nbytes

    addresses = [cache.unsafe_buffer_pointer() for cache in caches]
    for _ in range(3):
        state = decode(engine._weights, state)
    assert [cache.unsafe_buffer_pointer() for cache in jax.tree.leaves(state.caches)] == addresses


def test_the_search_for_copies_finds_one_when_nothing_is_donated(implementation, checkpoint):
    engine, state = start(checkpoint, implementation, [[1, 2, 3]])
    step = jax.jit(partial(steps.decode, engine._config, engine._ops)).lower(engine._weights, state).compile()
    assert makers_of(step, [state.caches[0][0].shape])


@pytest.mark.providers("cuda")
def test_a_replay_reads_new_lengths_and_a_new_table_and_calls_no_handler(implementation, checkpoint, rng):
    prompts = [rng.integers(256, size=length).tolist() for length in (700, 20)]
    engine, state = start(checkpoint, implementation, prompts)
    decode, handler_calls = engine.compiled(steps.decode, state), providers.CUDA.module.handler_calls
    # The two sequences change rows, in the buffers that the graph has recorded.
    swap = jax.jit(
        lambda state: steps.State(state.caches, *(rows[::-1] for rows in state[1:])), donate_argnums=0
    )
    swap = swap.lower(state).compile()

    def step_and_swap(state):
        for prompt, token in zip(prompts, state.tokens.tolist(), strict=True):
            prompt.append(token)
        prompts.reverse()
        return jax.block_until_ready(decode(engine._weights, swap(state)))

    at_first = handler_calls()
    for _ in range(4):
        state = step_and_swap(state)
    recorded = handler_calls()
    assert recorded > at_first
    state = step_and_swap(state)
    assert handler_calls() == recorded

    assert state.lengths.tolist() == [25, 705]
    for prompt, token, logprob in zip(prompts, state.tokens.tolist(), state.logprobs.tolist(), strict=True):
        expected = reference_logprobs(checkpoint, prompt)[-1]
        np.testing.assert_allclose([expected[token], expected.max()], logprob, atol=0.03)
