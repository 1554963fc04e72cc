"""Compiling steps ahead on other threads, and `warm_up`."""

import logging
import re
import subprocess
import sys
import threading
from dataclasses import replace

import jax
import pytest

from infiniops_jax.engine.compiler import Compiler
from infiniops_jax.engine.shapes import Limits
from infiniops_jax.llama import LLM, SamplingParams
from support.results import assert_greedy, count_steps, counting_compiles, random_prompts

WAIT_SECONDS = 60
FURTHER_OPTIONS = [
    {"prompt_logprobs": True, "top_logprobs": 3},
    {"temperature": 1, "min_p": 0.1, "presence_penalty": 1, "logit_bias": {3: 1.0}, "min_new_tokens": 2},
    {"regex": "[a-z]+"},
]


class Program:
    """What stands for a lowered program. It compiles to its key, once `may_end` is set."""

    def __init__(self, key, may_end=None):
        self.key, self.may_end = key, may_end

    def compile(self):
        assert self.may_end is None or self.may_end.wait(WAIT_SECONDS)
        return self.key


def join_compilers():
    for thread in threading.enumerate():
        if thread.name == "infiniops-compiler":
            thread.join(WAIT_SECONDS)
            assert not thread.is_alive()


@pytest.fixture
def compiles_ahead(monkeypatch):
    of_cpu = Limits.of_cpu
    monkeypatch.setattr(Limits, "of_cpu", lambda page_size: replace(of_cpu(page_size), compiles_ahead=True))


def test_what_is_expected_compiles_once_in_order_on_threads_with_the_makers_configuration():
    traces = []

    def lower(key):
        traces.append((key, threading.current_thread().name, jax.numpy_rank_promotion.value))
        return [Program(key)]

    with jax.numpy_rank_promotion("warn"):
        compiler = Compiler(lower, uses_threads=True)
    for _ in range(2):
        compiler.expect("abca")
        join_compilers()
        assert [compiler.get(key) for key in "cab"] == [["c"], ["a"], ["b"]]
    assert traces == [(key, "infiniops-compiler", "warn") for key in "abc"]


def test_a_compile_is_logged_when_its_step_is_first_used_and_so_never_after_a_call(caplog):
    compiler = Compiler(lambda key: [Program(key)], uses_threads=True)
    with caplog.at_level(logging.INFO, "infiniops_jax.llama"):
        compiler.expect("ab")
        join_compilers()
        assert not caplog.messages
        assert compiler.get("b") == compiler.get("b") == ["b"]
    assert [message.split()[:2] for message in caplog.messages] == [["Compiling", "b"]]


def test_a_step_that_is_needed_does_not_wait_for_xla_to_end_others():
    may_end = threading.Event()
    compiler = Compiler(lambda key: [Program(key, None if key == 99 else may_end)], uses_threads=True)
    compiler.expect(range(100))
    assert compiler.get(99) == [99]
    compiler.expect([])
    may_end.set()
    join_compilers()


def test_with_no_threads_only_what_is_needed_compiles():
    traces = []
    compiler = Compiler(lambda key: traces.append(key) or [Program(key)], uses_threads=False)
    compiler.expect("abc")
    assert (compiler.get("b"), traces) == (["b"], ["b"])


def test_an_error_is_raised_only_for_its_own_step_and_is_not_kept():
    broken = {"a", "b"}
    compiler = Compiler(lambda key: 1 / 0 if key in broken else [Program(key)], uses_threads=True)
    compiler.expect("abc")
    join_compilers()
    assert compiler.get("c") == ["c"]
    with pytest.raises(ZeroDivisionError):
        compiler.get("a")
    broken.clear()
    assert (compiler.get("a"), compiler.get("b")) == (["a"], ["b"])


def test_a_compile_ahead_that_fails_while_its_step_waits_is_tried_again():
    """While the pool grows, XLA's autotuner may find no memory."""
    has_begun, may_fail = threading.Event(), threading.Event()

    def lower(key):
        if has_begun.is_set():
            return [Program(key)]
        has_begun.set()
        may_fail.wait(WAIT_SECONDS)
        raise MemoryError

    compiler = Compiler(lower, uses_threads=True)
    compiler.expect("a")
    assert has_begun.wait(WAIT_SECONDS)
    threading.Timer(0.1, may_fail.set).start()
    assert compiler.get("a") == ["a"]


def test_a_job_compiles_ahead_only_what_it_uses_and_repeats_bit_for_bit(
    compiles_ahead, checkpoint, rng, caplog, monkeypatch
):
    llm, prompts = LLM(checkpoint, prefix_caching=False), random_prompts(rng, 9, 3, 20)
    params = [SamplingParams(max_new_tokens=count, ignore_eos=True) for count in (9, 2, 2)]
    launch, compiled_at_launch, compiler = llm._runner.launch, [], llm._runner._compiler

    def launch_when_idle(step, pages):
        join_compilers()
        compiled_at_launch.append(len(compiler.ready) + len(compiler._begun))
        launch(step, pages)

    monkeypatch.setattr(llm._runner, "launch", launch_when_idle)
    with caplog.at_level(logging.INFO, "infiniops_jax.llama"):
        results = llm.generate(prompts, sampling_params=params)
        assert llm.generate(prompts, sampling_params=params) == results
    assert set(compiled_at_launch) == {len(llm._runner.compiled)} == {3}
    pattern = (
        r"Compiling the decode step \(batch 4, tokens 4, greedy, .*\) took \S+ s to trace and \S+ s in XLA"
    )
    assert any(re.fullmatch(pattern, message) for message in caplog.messages)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(checkpoint, prompt, result)


def test_a_step_that_cannot_compile_fails_the_call_that_needs_it(compiles_ahead, checkpoint, monkeypatch):
    llm = LLM(checkpoint)
    forward = type(llm.model).forward

    def without_two_rows(self, weights, tokens, *rest):
        if len(tokens) == 2:
            raise ArithmeticError
        return forward(self, weights, tokens, *rest)

    monkeypatch.setattr(type(llm.model), "forward", without_two_rows)
    assert len(llm.generate([[1, 2]] * 4, max_new_tokens=3, stop="never")) == 4  # It expects two rows.
    with pytest.raises(ArithmeticError):
        llm.generate([[1, 2]] * 2, max_new_tokens=3, ignore_eos=True)
    assert len(llm.generate([[1, 2]], max_new_tokens=3, ignore_eos=True)[0].token_ids) == 3


def test_python_exits_cleanly_with_compiles_pending():
    script = """if True:
        import threading, jax
        from infiniops_jax.engine.compiler import Compiler
        has_begun = threading.Event()

        def lower(size):
            lowered = jax.jit(jax.numpy.linalg.det).lower(jax.ShapeDtypeStruct((size, size), "float32"))
            has_begun.set()
            return [lowered]

        Compiler(lower, uses_threads=True).expect(range(4, 100_000))
        has_begun.wait()
    """
    done = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_after_warming_up_the_pool_is_full_and_nothing_compiles(checkpoint, rng, monkeypatch):
    monkeypatch.setattr("infiniops_jax.engine.kv_cache.pool_tokens", lambda *_: 20_000)
    llm = LLM(checkpoint, max_num_seqs=2, max_num_batched_tokens=32)
    (before,) = llm.generate([[1, 2, 3]], max_new_tokens=4)
    assert llm._runner.pool_pages * 16 < 20_000
    llm.warm_up()
    assert len(llm._runner.state.caches[0][0]) * 16 == 20_000

    prompts, steps = random_prompts(rng, 40, 2, 9), count_steps(llm, monkeypatch)
    with counting_compiles() as compiles:
        results = llm.generate(prompts, max_new_tokens=6, ignore_eos=True)
        llm.sleep()
        llm.generate(prompts, max_new_tokens=6, ignore_eos=True, temperature=1)
        assert llm.generate([[1, 2, 3]], max_new_tokens=4) == [before]
        for options in FURTHER_OPTIONS:
            llm.generate(prompts, max_new_tokens=6, **options)
    assert not compiles
    assert len({step.kind for step in steps}) == 9
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(checkpoint, prompt, result)
    with pytest.raises(ValueError, match="`sequence_length` must be an integer of 1 or more, got 0"):
        llm.warm_up(0)
