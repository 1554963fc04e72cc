"""Show how time and memory grow on the CPU at ten times the context, the pool or the requests. Linux only."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
from cpu import Scenario, our_seconds, read_sizes

import infiniops_jax as ops
from infiniops_jax.cli.flags import DEFAULT_MODEL
from infiniops_jax.llama import LLM

Timed = tuple[Callable[[], float], float]  # What times some work, and its bytes or float operations.
Case = Callable[[int], Timed]  # Of a size.


def model_case(scenario: Scenario, by_bytes: bool, pool: int | None = None) -> Timed:
    llm = LLM(DEFAULT_MODEL, prefix_caching=False, implementation="cpu", kv_cache_tokens=pool)
    size, flops = scenario.work(read_sizes(DEFAULT_MODEL))
    return partial(our_seconds, llm, scenario), size if by_bytes else flops


def prompt(tokens: int) -> Timed:
    return model_case(Scenario("", 1, tokens, 1), by_bytes=False)


def decode(context: int) -> Timed:
    return model_case(Scenario("", 1, context, 512), by_bytes=True)


def decode_in_pool(pool: int) -> Timed:
    return model_case(Scenario("", 1, 32, 128), by_bytes=True, pool=pool)


def requests(count: int) -> Timed:
    return model_case(Scenario("", count, 8, 16), by_bytes=False)


def attention(tokens: int) -> Timed:
    heads, head_size, bounds = 4, 128, np.array([0, tokens], np.int32)
    x = np.random.default_rng(0).standard_normal((tokens, heads, head_size), np.float32).astype("bfloat16")
    q, kv = jax.device_put((x, x[:, :1].copy()), jax.devices("cpu")[0])

    def seconds() -> float:
        start = time.perf_counter()
        ops.flash_attn_varlen_func(q, kv, kv, bounds, bounds, tokens, tokens, causal=True).block_until_ready()
        return time.perf_counter() - start

    return seconds, 2 * tokens**2 * heads * head_size


CASES: dict[str, tuple[Case, int]] = {
    "Tokens of a prompt": (prompt, 512),
    "Context, while decoding": (decode, 512),
    "Tokens in the pool, while decoding": (decode_in_pool, 8192),
    "Requests": (requests, 32),
    "Tokens of one causal attention call": (attention, 4096),
}


def peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(case: Case, size: int) -> tuple[float, float, int]:
    """The work, its seconds, and the process's peak memory."""
    seconds, work = case(size)
    seconds()
    return work, statistics.median(seconds() for _ in range(3)), peak_bytes()


def main() -> None:
    print("| Ten times the | Sizes | Workload grows | Time grows | Peak memory, MB |\n|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        for name, (case, size) in CASES.items():
            small, large = (np.array(processes.apply(measure, (case, n))) for n in (size, 10 * size))
            work, seconds, _ = large / small
            memory = f"{small[2] / 1e6:,.0f} to {large[2] / 1e6:,.0f}"
            print(
                f"| {name} | {size:,} to {10 * size:,} | {work:.2f} | {seconds:.2f} | {memory} |", flush=True
            )


if __name__ == "__main__":
    main()
