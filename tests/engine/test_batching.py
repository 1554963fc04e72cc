"""Many requests in one pool, through a real model."""

import gc
import logging
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from infiniops_jax.engine.shapes import Limits
from infiniops_jax.llama import LLM
from support.checkpoints import write_checkpoint
from support.results import (
    assert_greedy,
    assert_same_tokens,
    count_steps,
    held_pages,
    mixed_job,
    plain_logprobs,
    preemptions,
    random_prompts,
)


@pytest.mark.providers("cpu")
def test_500_requests_in_a_small_pool_each_give_what_they_give_alone(
    implementation, tmp_path, rng, monkeypatch
):
    folder = write_checkpoint(tmp_path, "float32", eos_token_id=list(range(0, 256, 32)))
    prompts = mixed_job(rng, 500, longest=120)
    llm = LLM(folder, implementation=implementation, kv_cache_tokens=640)
    steps = count_steps(llm, monkeypatch)
    results = llm.generate(prompts, max_new_tokens=48)

    assert sum(sorted(len(p) + len(r.token_ids) for p, r in zip(prompts, results, strict=True))[:50]) > 640
    assert preemptions(steps) > 0
    assert {result.finish_reason for result in results} == {"stop", "length"}
    assert held_pages(llm) == 0
    single = LLM(folder, implementation=implementation, prefix_caching=False)
    assert_same_tokens(
        folder, prompts, results, [single.generate([p], max_new_tokens=48)[0] for p in prompts]
    )


def test_requests_that_are_preempted_match_a_plain_model(implementation, checkpoint, rng, monkeypatch):
    llm = LLM(checkpoint, implementation=implementation, kv_cache_tokens=128)
    prompts, steps = mixed_job(rng, 8, longest=24), count_steps(llm, monkeypatch)
    for prompt, result in zip(
        prompts, llm.generate(prompts, max_new_tokens=40, ignore_eos=True), strict=True
    ):
        assert_greedy(checkpoint, prompt, result)
    assert preemptions(steps) > 0


@pytest.mark.providers("cpu")
def test_a_gpus_deeper_queue_gives_the_same_tokens(implementation, tmp_path, rng, monkeypatch):
    folder, prompts = (
        write_checkpoint(tmp_path, "float32", eos_token_id=[0, 1, 2]),
        mixed_job(rng, 6, longest=20),
    )
    expected = LLM(folder, implementation=implementation).generate(prompts, max_new_tokens=43)
    monkeypatch.setattr(Limits, "of_cpu", Limits.of_cuda_kernels)
    llm = LLM(folder, implementation=implementation, kv_cache_tokens=160)
    for _ in range(2):
        assert_same_tokens(folder, prompts, llm.generate(prompts, max_new_tokens=43), expected)


def test_memory_stays_flat_from_job_to_job(checkpoint, rng):
    llm = LLM(checkpoint, kv_cache_tokens=2048)

    def job():
        llm.generate(random_prompts(rng, *[40] * 100), max_new_tokens=3, ignore_eos=True)
        gc.collect()
        # Python's cache of attribute lookups fills up slowly with names that JAX's C++ makes.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        return sum(array.nbytes for array in jax.live_arrays()), tracemalloc.get_traced_memory()[0]

    job()
    tracemalloc.start()
    try:
        job()
        (device_before, host_before), *_, (device_after, host_after) = (job() for _ in range(4))
    finally:
        tracemalloc.stop()
    assert device_after <= device_before
    assert host_after - host_before < 30_000  # The tokens of the last three jobs alone take 50,000.


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_prefix_is_shared_within_and_between_calls(checkpoint, rng, monkeypatch, prefix_caching):
    llm, (prefix,) = LLM(checkpoint, prefix_caching=prefix_caching), random_prompts(rng, 50)
    steps = count_steps(llm, monkeypatch)
    for prompts in ([[*prefix, 1], [*prefix, 2]], [[*prefix, 3]]):
        for prompt, result in zip(prompts, llm.generate(prompts, max_new_tokens=1), strict=True):
            assert_greedy(checkpoint, prompt, result)
    starts = [start for step in steps for start in step.starts]
    assert starts == ([0, 48, 48] if prefix_caching else [0, 0, 0])


@pytest.mark.providers("cpu")
def test_the_default_pool_starts_small_and_keeps_its_pages_as_it_grows(implementation, checkpoint, rng):
    llm, prompts = LLM(checkpoint, implementation=implementation), random_prompts(rng, 1, 2, 3, 4)
    llm.generate([[1]], max_new_tokens=2)
    assert len(llm._runner.state.caches[0][0]) * 16 == 2048
    results = llm.generate(prompts[:3], max_new_tokens=700, ignore_eos=True)  # It runs out on the way.
    assert len(llm._runner.state.caches[0][0]) * 16 == 4096
    assert_greedy(checkpoint, prompts[2], results[2])


def test_new_lengths_do_not_recompile(checkpoint, rng, caplog):
    llm = LLM(checkpoint)
    with caplog.at_level(logging.INFO, "infiniops_jax.llama"):
        llm.generate(random_prompts(rng, 3, 9, 4), max_new_tokens=2, ignore_eos=True)
        assert len(caplog.messages) == 2
        llm.generate(random_prompts(rng, 8, 2, 11, 7), max_new_tokens=90, ignore_eos=True)
        assert len(caplog.messages) == 2


def test_a_second_process_finds_its_steps_in_the_compilation_cache(checkpoint, tmp_path):
    script = """if True:
        import sys, jax
        from infiniops_jax.cli import main
        jax.monitoring.register_event_listener(lambda event, **_: print(event, file=sys.stderr))
        main(["generate", "--model", sys.argv[1], "--prompt", "Hi", "--temperature=1", "--seed=0",
              "--max-new-tokens=64"])
    """
    environment = {key: value for key, value in os.environ.items() if "COMPILATION_CACHE" not in key}
    first, second = (
        subprocess.run(
            [sys.executable, "-c", script, checkpoint],
            env=environment | {"XDG_CACHE_HOME": str(tmp_path)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=True,
        )
        for _ in range(2)
    )
    assert first.stdout == second.stdout != ""
    assert first.stderr.count("cache_misses") == second.stderr.count("cache_hits") >= 2
    assert "cache_misses" not in second.stderr


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_after_an_error_the_model_and_an_open_stream_still_work(checkpoint, monkeypatch, error):
    llm, options = LLM(checkpoint, prefix_caching=False), {"max_new_tokens": 30, "ignore_eos": True}
    (expected,), stream = llm.generate("Hi", **options), llm.stream("Hi", **options)
    first = next(stream)

    launch = llm._runner.launch

    def lose_the_cache(step, pages):
        if all(row.request.max_length == 33 for row in step.rows):  # The stream's alone.
            return launch(step, pages)
        llm._runner.state.caches[0][0].delete()  # As a step does that fails after the donation.
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(llm._runner, "launch", lose_the_cache)
        with pytest.raises(error):
            llm.generate(["a", "b"])
    assert first + "".join(stream) == expected.text
    assert llm.generate("Hi", **options) == [expected]
    assert held_pages(llm) == 0


def test_threads_share_one_model(checkpoint, rng):
    llm, prompts = LLM(checkpoint), random_prompts(rng, 3, 30, 9, 20)
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda prompt: llm.generate([prompt], max_new_tokens=20)[0], prompts)
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(checkpoint, prompt, result)


@pytest.mark.parametrize(("name", "dtype"), [("fp8", "float8_e4m3fn"), ("fp8_e5m2", "float8_e5m2")])
def test_an_fp8_cache_matches_a_plain_model_that_rounds_its_keys_and_values(
    implementation, tmp_path, rng, name, dtype
):
    # In float16, a value near the middle of two fp8 values may round the other way, so some error stays.
    precision, error_left = ("float16", 0.5) if implementation == "cuda" else ("float32", 0.01)
    folder, (prompt,) = write_checkpoint(tmp_path, precision, num_hidden_layers=1), random_prompts(rng, 20)
    llm = LLM(folder, implementation=implementation, kv_cache_dtype=name)
    (result,) = llm.generate([prompt], max_new_tokens=40, ignore_eos=True)
    rounded, unrounded = (
        np.abs(plain_logprobs(folder, prompt, result, stored)[1] - result.logprobs).mean()
        for stored in (dtype, None)
    )
    assert rounded < error_left * unrounded


def test_steps_keep_to_the_limits_that_were_asked_for(implementation, checkpoint, rng, monkeypatch):
    llm = LLM(checkpoint, implementation=implementation, max_num_seqs=3, max_num_batched_tokens=21)
    prompts, steps = random_prompts(rng, 50, 2, 3, 4, 5, 6), count_steps(llm, monkeypatch)
    results = llm.generate(prompts, max_new_tokens=5, ignore_eos=True)
    assert (llm.max_num_seqs, llm.max_num_batched_tokens) == (3, 21)
    assert max(len(step.rows) for step in steps) == 3
    assert max(sum(step.ends) - sum(step.starts) for step in steps) == 21
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(checkpoint, prompt, result)


@pytest.mark.providers("cpu", "cuda")
def test_a_gpus_largest_steps_match_a_plain_model(implementation, checkpoint, rng, monkeypatch):
    monkeypatch.setattr(Limits, "of_cpu", Limits.of_cuda_kernels)
    llm, prompts = LLM(checkpoint, implementation=implementation), random_prompts(rng, *[22] * 400)
    steps = count_steps(llm, monkeypatch)
    results = llm.generate(prompts, max_new_tokens=4, ignore_eos=True)
    assert {(512, 8192), (416, 0)} <= {step.shape[:2] for step in steps}
    for index in (0, 257, 372, 399):
        assert_greedy(checkpoint, prompts[index], results[index])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_num_seqs": 0}, ValueError, "`max_num_seqs` must be an integer of 1 or more, got 0"),
        ({"max_num_batched_tokens": 1.5}, ValueError, "`max_num_batched_tokens` must be an integer of 1 or"),
        ({"max_num_seqs": 9, "max_num_batched_tokens": 8}, ValueError, "`max_num_seqs`, which is 9, got 8"),
        ({"max_num_batched_tokens": 10**12}, MemoryError, "`max_num_batched_tokens=1000000000000` needs"),
    ],
)
def test_bad_limits_are_named(checkpoint, options, error, message):
    with pytest.raises(error, match=message):
        LLM(checkpoint, **options)
