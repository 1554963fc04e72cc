"""Checks on what `LLM` gives."""

from contextlib import contextmanager

import jax
import numpy as np

from support.checkpoints import reference_logprobs

# On log-probabilities near -3, after some thirty roundings to the dtype over two layers.
TOLERANCE = {"float32": 1e-4, "float16": 0.03}


def random_prompts(rng, *lengths):
    return [rng.integers(256, size=length).tolist() for length in lengths]


def plain_logprobs(folder, prompt, result, cache_dtype=None):
    """The plain model's, for every token at each position of the result; and for the chosen ones."""
    logprobs = reference_logprobs(folder, [*prompt, *result.token_ids], cache_dtype)[len(prompt) - 1 : -1]
    return logprobs, logprobs[np.arange(len(logprobs)), result.token_ids]


def assert_greedy(folder, prompt, result, tolerance=TOLERANCE["float16"]):
    logprobs, chosen = plain_logprobs(folder, prompt, result)
    np.testing.assert_allclose(result.logprobs, chosen, atol=tolerance)
    np.testing.assert_allclose(chosen, logprobs.max(-1), atol=tolerance)


def assert_same_tokens(folder, prompts, results, references):
    """In float32. A request may part from its reference only at a near tie, and at most 1% of them."""
    parted = 0
    for prompt, result, reference in zip(prompts, results, references, strict=True):
        same = len(reference.token_ids)
        if result.token_ids != reference.token_ids:
            same = next(
                i
                for i, pair in enumerate(zip(result.token_ids, reference.token_ids, strict=False))
                if len(set(pair)) > 1
            )
            second, first = np.sort(plain_logprobs(folder, prompt, reference)[0][same])[-2:]
            assert first - second < 1e-4
            parted += 1
        np.testing.assert_allclose(
            result.logprobs[:same], reference.logprobs[:same], atol=TOLERANCE["float32"]
        )
    assert parted <= len(prompts) / 100


def mixed_job(rng, count, longest):
    """Prompts of mixed length. Half begin with a part of one of three prefixes."""
    stems = random_prompts(rng, *[longest] * 3)
    prompts = random_prompts(rng, *rng.integers(1, longest, size=count))
    for prompt in prompts[::2]:
        shared = rng.integers(len(prompt) + 1)
        prompt[:shared] = stems[rng.integers(3)][:shared]
    return prompts


def count_steps(llm, monkeypatch):
    """A list that gets every step that the model is sent."""
    steps, launch = [], llm._runner.launch
    monkeypatch.setattr(llm._runner, "launch", lambda step, pages: (steps.append(step), launch(step, pages)))
    return steps


@contextmanager
def counting_compiles():
    """In any thread, and of any function."""
    compiles = []

    def note(event, _, **details):
        if event.endswith("backend_compile_duration"):
            compiles.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield compiles
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def chunks(steps):
    """Each row of these steps, with where its tokens start and end."""
    return [chunk for step in steps for chunk in zip(step.rows, step.starts, step.ends, strict=True)]


def preemptions(steps):
    last_end, count = {}, 0
    for row, start, end in chunks(steps):
        count += start < last_end.get(row, 0)
        last_end[row] = end
    return count


def held_pages(llm):
    pool = llm._engine.scheduler.pool
    return llm._thread.run(lambda: pool.limit - pool.available)
