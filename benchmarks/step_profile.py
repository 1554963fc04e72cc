"""Split the steps of `LLM.generate` on a GPU into kernels, gaps and host time."""

import argparse
import os
import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ours import load
from workloads import MODELS, Workload

from infiniops_jax import providers

_STEPS = 64
Event = tuple[float, float, str]  # Its end and its start in microseconds, and its name.


def device_events(call: Callable[[], Any]) -> list[Event]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            call()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    return sorted(
        (event.end_ns / 1e3, event.start_ns / 1e3, event.name)
        for plane in data.planes
        for line in plane.lines
        if plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
        for event in line.events
    )


def short_name(kernel: str) -> str:
    ours = re.search(r"(\w+Kernel)(?:<.*?(?:Tile|Shape)(<.*?>)|<.*?(\w+)<)?", kernel)
    return " ".join(filter(None, ours.groups())) if ours else re.sub(r"[_.]\d+$", "", kernel)[:60]


def split_device_time(events: list[Event]) -> tuple[Counter[str], Counter[str]]:
    """Each kernel's time and count. Where kernels overlap, one's time begins when the one before ends."""
    times: Any = Counter()
    counts: Counter[str] = Counter()
    now = events[0][1]
    for end, start, name in events:
        times["gaps"] += max(start - now, 0)
        times[short_name(name)] += end - max(start, now)
        counts[short_name(name)] += 1
        now = end
    return times, counts


def python_cpu_seconds() -> float:
    """Of Python's threads, the engine's among them. XLA's own may spin while they wait."""
    idents = [thread.ident for thread in threading.enumerate() if thread.ident]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in idents)


def split_host_time(call: Callable[[], Any]) -> dict[str, float]:
    """The mean microseconds of a call. The host is the bottleneck if it never waits."""
    start, cpu_start, calls = time.perf_counter(), python_cpu_seconds(), 0
    while time.perf_counter() - start < 1:  # A thread's clock may be coarse.
        call()
        calls += 1
    whole, busy = time.perf_counter() - start, python_cpu_seconds() - cpu_start
    return {"scheduling and launching": 1e6 * busy / calls, "waiting": 1e6 * (whole - busy) / calls}


def profile(work: Workload) -> None:
    llm, decodes = load(work.model), work.kind == "step"
    shape = len(work.lengths), work.lengths[0] - decodes * _STEPS // 2
    prompts = np.random.default_rng(0).integers(work.model.vocabulary, size=shape).tolist()

    def measure(tokens: int) -> Counter[tuple[str, str]]:
        def call() -> None:
            llm.generate(prompts, max_new_tokens=tokens, ignore_eos=True)

        for _ in range(3):  # To compile, to size the pool, and to record the graphs.
            call()
        figures: Any = {("host", part): time for part, time in split_host_time(call).items()}
        before = providers.CUDA.module.handler_calls()
        call()
        figures["count", "handlers"] = providers.CUDA.module.handler_calls() - before
        for kind, parts in zip(("GPU", "count"), split_device_time(device_events(call)), strict=True):
            figures |= {(kind, name): value for name, value in parts.items()}
        return Counter(figures)

    # As in gpu.py, decode is what more tokens add to a call that makes one.
    figures, steps = (measure(1 + _STEPS), _STEPS) if decodes else (measure(1), 1)
    figures.subtract(measure(1) if decodes else {})
    print(f"\n{work.name}, with {figures['count', 'handlers'] / steps:.2g} handler calls a step\n")
    print("| Where | Part | Launches | µs |\n|---|---|---|---|")
    for (kind, name), value in sorted(figures.items(), key=lambda item: (item[0][0], -item[1])):
        if kind != "count" and abs(value) / steps >= 0.5:
            launches = figures["count", name] / steps
            print(f"| {kind} | {name} | {f'{launches:.3g}' if launches else ''} | {value / steps:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="+", help="parts of workloads' names, such as '1B step 1x'")
    patterns = parser.parse_args().patterns
    # Or the profiler would turn CUDA graphs off.
    os.environ["XLA_FLAGS"] = (
        f"--xla_enable_command_buffers_during_profiling=true {os.environ.get('XLA_FLAGS', '')}"
    )
    for work in MODELS:
        if any(text in work.name for text in patterns):
            profile(work)


if __name__ == "__main__":
    main()
