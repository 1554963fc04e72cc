"""`submit`, `as_completed` and `SamplingParams`, and the engine's thread behind them."""

import asyncio
import subprocess
import sys
import threading
import time
from contextlib import suppress

import jax
import pytest

from infiniops_jax.llama import LLM, Chat, PromptError, Result, SamplingParams
from support.checkpoints import write_checkpoint
from support.own_models import UNALIKE, Toy, toy_weights
from support.results import assert_greedy, held_pages

HELLO = [{"role": "user", "content": "Hi"}]
WARM = {"max_new_tokens": 20, "temperature": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "float16")


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, prefix_caching=False, kv_cache_tokens=2**17, max_num_seqs=32)


@pytest.fixture
def in_lockstep(llm, monkeypatch):
    """The engine takes steps only while the test waits, so that no request ends behind its back."""
    monkeypatch.setattr(llm._thread, "in_lockstep", True)


def assert_add_up(updates, result):
    assert [token for update in updates for token in update.token_ids] == result.token_ids
    assert [logprob for update in updates for logprob in update.logprobs] == result.logprobs
    assert "".join(update.text for update in updates) == result.text
    assert [update.finish_reason for update in updates] == [None] * len(result.token_ids) + [
        result.finish_reason
    ]


@pytest.mark.parametrize("stops", [False, True])
def test_a_handles_updates_add_up_to_what_generate_gives(llm, stops):
    options = WARM | {"seed": 3}
    (expected,) = llm.chat(HELLO, **options)
    if stops:
        options["stop"] = expected.text[6:9]
        (expected,) = llm.chat(HELLO, **options)
        assert expected.finish_reason == "stop"
    handle = llm.submit(HELLO, **options)
    updates = list(handle)
    assert_add_up(updates, expected)
    assert (handle.done(), handle.result(), list(handle)) == (True, expected, updates)


def test_handles_can_be_awaited_together(llm, folder):
    async def read(handle):
        return [update async for update in handle], await handle

    async def main():
        return await asyncio.gather(*(read(llm.submit([n], max_new_tokens=9 + n)) for n in range(3)))

    for token, (updates, result) in enumerate(asyncio.run(main())):
        assert_add_up(updates, result)
        assert_greedy(folder, [token], result)


def joined(updates):
    tokens = [token for update in updates for token in update.token_ids]
    columns = [
        [entry for update in updates for entry in getattr(update, name)]
        for name in ("logprobs", "top_logprobs")
    ]
    text, last = "".join(update.text for update in updates), updates[-1]
    assert not any(update.finish_reason for update in updates[:-1])
    assert not any(update.prompt_logprobs for update in updates[1:])
    scores = updates[0].prompt_logprobs, updates[0].prompt_top_logprobs
    return Result(tokens, text, columns[0], last.finish_reason, last.error, columns[1], *scores)


@pytest.mark.parametrize("stop", [(), ["e", "never"]])
def test_batches_add_up_to_the_results_and_hold_all_that_has_come(llm, stop):
    async def read():
        return [batch async for batch in handle.batches()]

    options = WARM | {"max_new_tokens": 200, "n": 3, "top_logprobs": 2, "prompt_logprobs": True}
    handle = llm.submit("Hi", seed=1, stop=stop, **options)
    updates, results = [update for batch in asyncio.run(read()) for update in batch], handle.results()
    assert ("stop" in [result.finish_reason for result in results]) == bool(stop)
    assert [joined([update for update in updates if update.sample == i]) for i in range(3)] == results
    (whole,) = asyncio.run(read())
    assert [joined([update]) for update in whole] == results


def test_a_pause_between_batches_keeps_the_row_and_ends_with_the_request(llm, monkeypatch):
    take_step, may_step = llm._engine.step, threading.Semaphore(3)
    monkeypatch.setattr(llm._engine, "step", lambda: take_step() if may_step.acquire(timeout=0.002) else [])

    async def until(is_true):
        while not is_true():
            await asyncio.sleep(0.01)

    async def main():
        handle, before = llm.submit([1], max_new_tokens=60, ignore_eos=True), llm.stats().preemptions
        batches = handle.batches(pause=lambda: 10**6)
        first, rest = await anext(batches), asyncio.ensure_future(anext(batches))
        may_step.release(30)  # More than a caller may be away for.
        await until(lambda: len(handle._ticket.call.requests[0].logprobs) >= 30)
        rival = asyncio.ensure_future(llm.submit([2], n=llm.max_num_seqs, max_new_tokens=2))
        await until(lambda: len(llm._thread._waiters) == 2)
        may_step.release(1000)
        await rival
        return first + await rest, llm.stats().preemptions - before

    updates, preemptions = asyncio.run(asyncio.wait_for(main(), 120))
    assert (sum(len(update.token_ids) for update in updates), preemptions) == (60, 0)


def test_a_request_runs_while_nobody_waits_and_outlives_a_cancelled_wait(llm):
    async def main():
        handle = llm.submit([1], max_new_tokens=300, ignore_eos=True)
        with suppress(TimeoutError):
            await asyncio.wait_for(handle, 1e-4)
        while not handle.done():
            await asyncio.sleep(0.01)
        return handle.result()

    assert len(asyncio.run(asyncio.wait_for(main(), 120)).token_ids) == 300


def test_abort_keeps_the_tokens_so_far_and_frees_the_pages(llm, in_lockstep):
    handle = llm.submit([1], ignore_eos=True)
    first = next(iter(handle))
    handle.abort()
    result = handle.result()
    assert (result.finish_reason, result.token_ids[:1]) == ("abort", first.token_ids)
    assert_add_up(list(handle), result)
    assert held_pages(llm) == 0


def test_as_completed_takes_any_mix_of_prompts_and_yields_the_shortest_first(llm):
    prompts = ["Hi", HELLO, [5, 6], Chat(HELLO, {"speaker": "bot"})]
    params = [SamplingParams(max_new_tokens=count, ignore_eos=True) for count in (9, 3, 0, 6)]
    ended = list(llm.as_completed(prompts, sampling_params=params))
    assert [(index, len(result.token_ids)) for index, result in ended] == [(2, 0), (1, 3), (3, 6), (0, 9)]
    ids = [llm.tokenizer.encode(text) for text in ("Hi", "user: Hi\nassistant:", "user: Hi\nbot:")]
    assert llm.generate([*ids[:2], [5, 6], ids[2]], sampling_params=params) == [r for _, r in sorted(ended)]
    assert [index for index, _ in llm.as_completed(HELLO, max_new_tokens=1)] == [0]


def test_closing_as_completed_aborts_the_rest_and_keeps_what_has_ended(llm, in_lockstep):
    params = [SamplingParams(max_new_tokens=count, ignore_eos=True) for count in (2, None, 2)]
    completed = llm.as_completed([[1], [2], [3]], sampling_params=params)
    first = next(completed)
    completed.close()
    assert held_pages(llm) == 0
    assert (list(completed), sorted(completed.finished()), completed.finished()[0]) == ([], [0, 2], first[1])


def test_a_bad_prompt_is_named_before_any_work(llm):
    with pytest.raises(
        PromptError, match="Prompt 1: `tools` and `continue_final_message` need a conv"
    ) as caught:
        llm.as_completed([HELLO, "Hi"], tools=[])
    assert caught.value.index == 1
    with pytest.raises(TypeError, match="got both it and `seed`"):
        llm.generate("Hi", sampling_params=SamplingParams(), seed=1)
    with pytest.raises(ValueError, match="one entry for each of 2 prompts, got 1"):
        llm.generate(["a", "b"], sampling_params=[SamplingParams()])
    with pytest.raises(TypeError, match=r"must be a SamplingParams or a list of them, got \{'seed': 1}"):
        llm.generate("Hi", sampling_params={"seed": 1})


def test_a_seed_in_a_list_is_the_prompts_own_and_for_prompt_gives_a_calls_draws(llm):
    def draws(**options):
        return [result.token_ids for result in llm.generate([[1]] * 2, **options)]

    shared, own = draws(seed=7, **WARM), draws(seed=[7, 8], **WARM)
    assert len({*map(tuple, shared + own)}) == 4
    assert draws(sampling_params=[SamplingParams(seed=seed, **WARM) for seed in (8, 7)]) == own[::-1]
    params = SamplingParams(seed=7, **WARM)
    assert draws(sampling_params=params) == shared
    assert draws(sampling_params=[params.for_prompt(index) for index in (1, 0)]) == shared[::-1]


def test_a_call_does_not_wait_for_half_read_streams(llm, in_lockstep):
    rows = llm.max_num_seqs
    streams = [llm.stream([1], ignore_eos=True, temperature=9, max_new_tokens=4000) for _ in range(rows)]
    for stream in streams:
        next(stream)
    llm.generate([[1, 2, 3]], max_new_tokens=3)
    assert llm._thread.run(lambda: len(llm._engine.calls)) == rows


def test_in_lockstep_the_engine_stands_still_while_nobody_waits(llm, in_lockstep):
    handle = llm.submit([1], ignore_eos=True)
    updates = iter(handle)
    next(updates), next(updates)
    time.sleep(0.1)
    with pytest.raises(RuntimeError, match="several processes cannot be awaited with asyncio"):
        asyncio.run(anext(aiter(handle)))
    handle.abort()
    assert len(handle.result().token_ids) == 2


def test_steps_are_compiled_under_the_configuration_in_force_when_the_llm_was_made():
    seen = []

    class Watching(Toy):
        def logits(self, weights, hidden):
            seen.append((jax.default_matmul_precision.value, jax.enable_x64.value))
            return super().logits(weights, hidden)

    with jax.default_matmul_precision("highest"), jax.enable_x64(True):
        llm = LLM.from_model(Watching(), toy_weights(UNALIKE))
    llm.generate([[1, 2]], max_new_tokens=3, temperature=1)  # A decode step takes another's outputs.
    assert seen == [("highest", True)] * 3


def test_python_exits_cleanly_while_requests_run(folder, tmp_path):
    script = """if True:
        import atexit, sys
        atexit.register(lambda: llm.generate([[1]]))  # It runs after the engine has stopped.
        from infiniops_jax.llama import LLM
        llm = LLM(sys.argv[1])
        handles = [llm.submit([token], ignore_eos=True) for token in range(9)]
        print(len(next(iter(handles[0])).token_ids))
    """
    done = subprocess.run(
        [sys.executable, "-c", script, folder], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert (done.returncode, done.stdout) == (0, "1\n")
    assert done.stderr.endswith("RuntimeError: The engine's thread has stopped.\n")
