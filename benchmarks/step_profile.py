"""Time work of engines.py on one model, then profile it, and print where the GPU's time goes."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import engine_ours
import jax
from engine_results import Results, failures, first_card
from engine_work import JOB, MODELS, Generate, Work, failure, measure, new_prompts, selected
from kernel_times import Event, Split

from infiniops_jax import providers


def traced(call: Callable[[], None]) -> tuple[list[Event], float]:
    """The GPU's events, and the call's microseconds."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            start = time.perf_counter()
            call()
            seconds = time.perf_counter() - start
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = [
        (event.end_ns / 1e3, event.start_ns / 1e3, event.name)
        for plane in data.planes
        for line in plane.lines
        if plane.name.startswith("/device:GPU") and line.name.startswith("Stream")
        for event in line.events
    ]
    return events, 1e6 * seconds


def profile(generate: Generate, work: Work, kernels: bool) -> list[str]:
    """As in the timing, a decode step is what more tokens add to a shorter call."""
    split, handler_calls = Split(), 0.0
    for count, weight in (work.new_tokens, 1 / work.steps), (work.baseline_tokens, -1 / work.steps):
        if not count:
            continue
        call = partial(generate, new_prompts(work), count, **work.sampling)
        if work is not JOB:  # Later work may have grown the pool, but none needs more of it than a job.
            call()
        before = providers.CUDA.module.handler_calls()
        split.add(*traced(call), weight)
        handler_calls += weight * (providers.CUDA.module.handler_calls() - before)
    what = "One decode step" if work.baseline_tokens else "The whole call"
    return [f"{what}, with {handler_calls:,.1f} handler calls.\n", *split.table(kernels)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(MODELS))
    parser.add_argument("work", nargs="*", help="such as job, 'batch 1' or 'one prompt' (default: all)")
    parser.add_argument("--kernels", action="store_true", help="list the kernels of each kind")
    parser.add_argument("--only", nargs="+", metavar="WORK", help="time all the work, but profile just this")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the times for `engines.py --merge`")
    flags = parser.parse_args()
    known = [work.name for work in MODELS[flags.model].works]
    profiled = flags.only or flags.work or known
    if unknown := [name for name in (*flags.work, *profiled) if name not in known]:
        parser.error(f"the work of {flags.model} is {known}, got {unknown}")
    # Or the profiler would turn CUDA graphs off.
    os.environ["XLA_FLAGS"] = (
        f"--xla_enable_command_buffers_during_profiling=true {os.environ.get('XLA_FLAGS', '')}"
    )

    results = Results(first_card()[0])
    label = {"model": flags.model, "who": "ours", "versions": engine_ours.versions()}
    with engine_ours.started(flags.model) as engine:
        # All timing comes first, since launches may stay slower once the profiler has been attached.
        for record in measure(engine.generate, selected(flags.model, [*(flags.work or known), *profiled])):
            results.add(label | record, flags.save)
        for work in selected(flags.model, profiled):
            print(f"\n{flags.model} {work.name} on the {results.card}", flush=True)
            try:
                print(*profile(engine.generate, work, flags.kernels), sep="\n", flush=True)
            except Exception as error:
                results.add(label | failure(f"{work.name}'s profile", error), flags.save)
    return 1 if failures(results.records) else 0


if __name__ == "__main__":
    sys.exit(main())
