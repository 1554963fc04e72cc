"""Time `LLM` on a GPU as a batch job uses it: many requests, a shared prefix, and sampling."""

import argparse
import logging
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any

import numpy as np
from engine_ours import load
from engine_work import MODELS

from infiniops_jax.cli.bench import measure
from infiniops_jax.cli.flags import positive
from infiniops_jax.llama import LLM, SamplingParams

_RNG = np.random.default_rng(0)
_SAMPLE_MS = 100
_VOCABULARY = MODELS["8B"].config["vocab_size"]  # The 1B has the same.
_FILTERS: dict[str, dict[str, Any]] = {
    "top-k": {"top_k": 50},
    "top-p": {"top_p": 0.9},
    "both": {"top_k": 50, "top_p": 0.9},
}


def _tokens(count: int) -> list[int]:
    return _RNG.integers(_VOCABULARY, size=count).tolist()


def _timed(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def seconds_and_utilization(function: Callable[[], object]) -> tuple[float, float]:
    """The driver counts the fraction of the time in which a kernel runs. A profiler would disable graphs."""
    query = "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--loop-ms={_SAMPLE_MS}"
    with subprocess.Popen(["nvidia-smi", "--id=0", *query], stdout=subprocess.PIPE, text=True) as monitor:
        try:
            seconds = _timed(function)
        finally:
            monitor.terminate()
        return seconds, statistics.mean(map(float, monitor.communicate()[0].split())) / 100


@contextmanager
def logged_compiles() -> Iterator[list[logging.LogRecord]]:
    """Collects the engine's log record of each step that it compiles within the block."""
    logger, handler = logging.getLogger("infiniops_jax.llama"), BufferingHandler(sys.maxsize)
    handler.addFilter(lambda record: record.getMessage().startswith("Compiling"))
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def many_requests(llm: LLM, count: int) -> str:
    inputs, outputs = _RNG.integers(100, 1025, size=(2, count)).tolist()
    params = [SamplingParams(max_new_tokens=length, ignore_eos=True) for length in outputs]

    def job(prompts: list[list[int]]) -> None:
        assert [len(result.token_ids) for result in llm.generate(prompts, sampling_params=params)] == outputs

    # The same lengths take the same steps, and other tokens find nothing in the prefix cache.
    first, second = ([_tokens(length) for length in inputs] for _ in range(2))
    with logged_compiles() as cold_compiles:
        cold = _timed(lambda: job(first))
    with logged_compiles() as warm_compiles:
        seconds, busy = seconds_and_utilization(lambda: job(second))
    return (
        f"{count} requests: {seconds:.1f} s, {sum(outputs) / seconds:,.0f} output tokens/s, "
        f"{(sum(inputs) + sum(outputs)) / seconds:,.0f} total tokens/s, GPU busy {busy:.1%}, "
        f"{len(warm_compiles)} steps compiled. "
        f"The run before it compiled {len(cold_compiles)} steps, and took {cold:.1f} s."
    )


def shared_prefix(llm: LLM, count: int = 64, prefix: int = 2000, own: int = 16) -> str:
    def seconds(shared: bool) -> float:
        common = _tokens(prefix)  # New each time, so that the call itself computes it.
        prompts = [(common if shared else _tokens(prefix)) + _tokens(own) for _ in range(count)]
        return _timed(lambda: llm.generate(prompts, max_new_tokens=1))

    _, _, apart, together = (seconds(shared) for shared in (False, True, False, True))
    return f"{count} prompts: {apart:.3f} s unshared, {together:.3f} s shared, ratio {apart / together:.1f}."


def sampling(llm: LLM) -> str:
    lines = []
    for batch in (1, 64):

        def step_us(batch: int = batch, **options: Any) -> float:
            rate = measure(llm, batch, 32, 256, repeats=1, **options)["decode_tokens_per_s"]
            assert rate is not None
            return 1e6 * batch / rate

        greedy = step_us()
        steps = {name: step_us(temperature=0.8, seed=0, **options) for name, options in _FILTERS.items()}
        costs = ", ".join(
            f"{name} {us - greedy:+.0f} µs ({us / greedy - 1:+.1%})" for name, us in steps.items()
        )
        lines.append(f"Batch {batch}: a greedy step takes {greedy:,.0f} µs; {costs}.")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=["requests", "prefix", "sampling"], action="append", help="default: all"
    )
    parser.add_argument("--requests", type=positive, default=500, metavar="N", help="default: %(default)s")
    parser.add_argument("--small", action="store_true", help="the 1B shape, not the 8B")
    flags = parser.parse_args()
    parts: dict[str, Callable[[LLM], str]] = {
        "requests": partial(many_requests, count=flags.requests),
        "prefix": shared_prefix,
        "sampling": sampling,
    }
    print(
        subprocess.check_output(
            ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"], text=True
        )
    )
    for name in flags.only or parts:
        # Timing a step repeats its prompts, which must not be cache hits.
        print(parts[name](load("1B" if flags.small else "8B", name != "sampling")), flush=True)


if __name__ == "__main__":
    main()
