"""Time what the sampling options, scoring and `n` cost on the 8B shape, in our engine or in vLLM."""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from engine_work import Generate, require_lengths

_RNG = np.random.default_rng(0)
_ROUNDS, _BATCH, _STEPS, _SHORT, _LONG = 6, 64, 128, 32, 2048
_PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5}
# Under vLLM's names. The first of each table is what the others are compared with.
_STEP_OPTIONS: dict[str, dict[str, Any]] = {
    "greedy step": {},
    "sampled step": {"temperature": 0.8},
    "penalties, min_p and 5 log-probabilities": {
        "temperature": 0.8,
        "min_p": 0.05,
        "logprobs": 5,
        **_PENALTIES,
    },
}
_PROMPT_OPTIONS: dict[str, dict[str, Any]] = {
    "prefill": {},
    "scoring": {"prompt_logprobs": 0},
    "scoring with 5 log-probabilities": {"prompt_logprobs": 5},
    "n=16": {"n": 16, "temperature": 1.0},
}


@contextmanager
def _ours() -> Iterator[Generate]:
    from engine_ours import load

    llm = load("8B", prefix_caching=True)

    def generate(prompts: list[list[int]], count: int, logprobs: int = 0, **options: Any) -> None:
        if "prompt_logprobs" in options:
            logprobs, options["prompt_logprobs"] = options["prompt_logprobs"], True
        results = llm.generate(
            prompts, max_new_tokens=count, ignore_eos=True, top_logprobs=logprobs, **options
        )
        require_lengths([result.token_ids for result in results], len(prompts) * options.get("n", 1), count)

    yield generate


@contextmanager
def _vllm() -> Iterator[Generate]:
    from engine_vllm import started

    with started("8B", prefix_caching=True) as engine:  # Without the cache, `n` answers share nothing.
        yield engine.generate


def _median_seconds(
    generate: Generate, table: dict[str, dict[str, Any]], prompts: int, length: int, count: int
) -> dict[str, float]:
    """The options take turns, so that a drift of the clocks reaches all alike. Two rounds compile."""
    times: dict[str, list[float]] = {name: [] for name in table}
    for turn in range(2 + _ROUNDS):
        for name in np.roll(list(table), turn).tolist():
            fresh = _RNG.integers(100, 100_000, (prompts, length)).tolist()
            start = time.perf_counter()
            generate(fresh, count, **table[name])
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[2:]) for name, each in times.items()}


def measure(generate: Generate) -> Iterator[dict[str, float]]:
    """Milliseconds. A step is what one more token adds to a call."""
    whole, first = (_median_seconds(generate, _STEP_OPTIONS, _BATCH, _SHORT, n) for n in (1 + _STEPS, 1))
    yield {name: 1e3 * (whole[name] - first[name]) / _STEPS for name in whole}
    yield {f"{name}, whole call": 1e3 * seconds for name, seconds in whole.items()}
    yield {name: 1e3 * each for name, each in _median_seconds(generate, _PROMPT_OPTIONS, 1, _LONG, 1).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["ours", "vllm"])
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the milliseconds as JSON")
    flags = parser.parse_args()
    figures: dict[str, float] = {}
    with (_vllm if flags.engine == "vllm" else _ours)() as generate:
        for table in measure(generate):
            figures |= table
            plain = next(iter(table.values()))
            for name, milliseconds in table.items():
                print(f"{name:54}{milliseconds:9.3f} ms{milliseconds / plain:8.3f} x", flush=True)
    if flags.save:
        flags.save.write_text(json.dumps(figures))


if __name__ == "__main__":
    main()
