"""Time whole models through infiniops_jax's `LLM.generate` and through vLLM's, and print a Markdown table.

The figures go to stdout as they come, and the engines' logs to stderr.
"""

import argparse
import signal
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from engine_process import EngineProcess
from engine_results import ENGINES, failures, first_card, merged
from engine_work import MODELS, WORK_NAMES, Record, selected

_VLLM_WORKING_GIB = 8  # For a model's activations, logits and CUDA graphs.
Peer = tuple[str, str]  # An engine and a model.


def fitting_together(peers: Sequence[Peer], free_gib: float) -> list[list[Peer]]:
    """Groups the peers so that the GPU holds each group at once. vLLM's start-up takes minutes."""

    def gib(group: Sequence[Peer]) -> float:
        return sum(MODELS[name].weights_gib + MODELS[name].cache_gib + _VLLM_WORKING_GIB for _, name in group)

    groups: list[list[Peer]] = []
    for peer in peers:
        if group := next((group for group in groups if gib([*group, peer]) <= free_gib), None):
            group.append(peer)
        else:
            groups.append([peer])
    return groups


def _time_group(processes: Sequence[EngineProcess], flags: argparse.Namespace) -> Iterator[Record]:
    """The processes start side by side. Once all are idle, each in turn is timed and ends."""
    deadline = time.monotonic() + flags.start_timeout
    for process in processes:
        process.begin_loading()
    for process in processes:
        yield process.start_up(deadline)
    for process in processes:
        yield from process.figures(flags.timeout)


def _run(models: Sequence[str], free_gib: float, flags: argparse.Namespace) -> Generator[Record, None, None]:
    """Ours go first and one at a time, so each has the whole card."""
    with ExitStack() as stack:

        def launch(engine: str, model: str) -> EngineProcess:
            process = EngineProcess(engine, model, flags.work)
            stack.callback(process.stop)
            return process

        peers = [(way, model) for model in models for way in MODELS[model].peers if way in flags.peers]
        groups = fitting_together(peers, free_gib) if "vllm" in flags.engines else []
        early = {peer: launch(*peer) for group in groups for peer in group if flags.overlap}
        for model in models if "ours" in flags.engines else ():
            yield from _time_group([launch("ours", model)], flags)
        for group in groups:
            yield from _time_group([early.get(peer) or launch(*peer) for peer in group], flags)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=list(MODELS), default=list(MODELS), help="default: all")
    work_help = f"any of: {', '.join(WORK_NAMES)} (default: all)"
    add("--work", nargs="+", choices=WORK_NAMES, default=WORK_NAMES, metavar="NAME", help=work_help)
    add("--engines", nargs="+", choices=list(ENGINES), help="default: both, or none with --merge")
    ways = list(dict.fromkeys(way for model in MODELS.values() for way in model.peers))
    add("--peers", nargs="+", choices=ways, default=ways, help="the ways to run vLLM (default: all)")
    add("--save", type=Path, metavar="FILE", help="write the records as JSON, for --merge and plot.py")
    add("--merge", nargs="+", type=Path, default=[], metavar="FILE", help="saved runs to put in the table")
    add(
        "--overlap",
        action="store_true",
        help="import vLLM while ours is timed. It stays off the GPU, but its CPU work can slow ours",
    )
    add("--start-timeout", type=float, default=360, metavar="SECONDS", help="default: %(default)s")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for a figure (default: %(default)s)")
    return parser


def main() -> int:
    parser = _parser()
    flags = parser.parse_args()
    flags.engines = flags.engines or ([] if flags.merge else list(ENGINES))
    models = [model for model in MODELS if model in flags.models and selected(model, flags.work)]
    if not models:
        parser.error(f"none of {', '.join(flags.models)} has any of this work: {', '.join(flags.work)}")
    if missing := [str(file) for file in flags.merge if not file.is_file()]:
        parser.error(f"--merge needs saved runs, and there is no {' or '.join(missing)}")

    card, free_gib = first_card() if flags.engines else (None, 0)
    results = merged(flags.merge, card)
    results.save(flags.save)
    earlier = len(results.records)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the engines are stopped too.
    try:
        with closing(_run(models, free_gib, flags)) as records:
            for record in records:
                results.add(record, flags.save)
    finally:
        failed = failures(results.records[earlier:])
        print("", *results.table(), *failed, sep="\n", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
