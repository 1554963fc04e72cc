"""Time streaming clients of `infiniops-jax serve`, and of vLLM's server, against `LLM.generate`.

The model has random weights and a made tokenizer, and prompts are token ids. One part runs at a time.
"""

import argparse
import json
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from engine_work import Record
from server_clients import clients, summary
from server_process import MODEL_NAME, jax_variables, python, started
from server_work import CONFIGS, WORKLOADS, Setup

_DELAYS = {"first_token": "First token", "event_gap": "Between events", "token": "A request's time per token"}


def time_server(who: str, setup: Setup, flags: argparse.Namespace) -> Iterator[Record]:
    def run(name: str, prompts: list[list[int]]) -> Record:
        options = {"model": MODEL_NAME, "max_tokens": setup.new_tokens, "ignore_eos": True}
        counts, cpu_start = server.counts(), server.cpu_seconds()
        streams, client_seconds = send([options | WORKLOADS[name].sampling | {"prompt": p} for p in prompts])
        cpu_seconds, record = server.cpu_seconds() - cpu_start, summary(streams, setup.new_tokens)
        record |= {
            "cores": cpu_seconds / record["seconds"],
            "client_cores": client_seconds / record["seconds"],
        }
        return record | {counter: count - counts[counter] for counter, count in server.counts().items()}

    start = time.monotonic()
    with (
        started(who, setup, Path(flags.logs or setup.folder, f"{who}.log")) as server,
        clients(setup.clients, flags.client_processes, server.port, flags.run_timeout) as send,
    ):
        server.wait_until_healthy(flags.start_timeout)
        start_up = time.monotonic() - start
        print(f"{who}: healthy after {start_up:.1f} s", flush=True)
        for name in setup.workloads:
            yield setup.measure(who, name, partial(run, name)) | {"seconds_to_healthy": start_up}


def time_generate(setup: Setup, flags: argparse.Namespace) -> list[Record]:
    program, output = Path(__file__).with_name("server_generate.py"), Path(setup.folder, "generate.json")
    with python([str(program), json.dumps(asdict(setup)), str(output)], jax_variables(setup)) as process:
        if status := process.wait(flags.start_timeout + flags.run_timeout * len(setup.workloads)):
            raise RuntimeError(f"{program.name} has ended with status {status}.")
    return json.loads(output.read_text())


def table(records: Sequence[Record]) -> str:
    baselines = {record["workload"]: record for record in records if record["who"] == "generate"}
    delays = (f"{title}, ms: median, p99" for title in _DELAYS.values())
    rows = [["Workload", "Through", "Tokens/s", "Of `generate`", *delays, "CPU cores", "Healthy after"]]
    rows.append(["---"] * len(rows[0]))
    for record in sorted(records, key=lambda record: list(WORKLOADS).index(record["workload"])):
        rate, baseline = record["tokens_per_s"], baselines.get(record["workload"])
        ratio = f"{rate / baseline['tokens_per_s']:.1%}" if baseline else ""
        row = [record["workload"], record["who"], f"{rate:,.0f}", ratio]
        if record is baseline:
            rows.append([*row, "", "", "", f"{record['cores']:.2f}", ""])
        else:
            row += [f"{record[f'{name}_p50_ms']:.1f}, {record[f'{name}_p99_ms']:.1f}" for name in _DELAYS]
            rows.append([*row, f"{record['cores']:.2f}", f"{record['seconds_to_healthy']:.0f} s"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--parts",
        nargs="+",
        choices=["ours", "generate", "vllm"],
        default=["ours", "generate"],
        help="in order",
    )
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), help="in order")
    add("--model", choices=list(CONFIGS), default="8B", help="its shape")
    add("--clients", type=int, default=256, metavar="N", help="also each engine's max_num_seqs")
    add("--client-processes", type=int, default=8, metavar="N", help="that the clients are spread over")
    add("--new-tokens", type=int, default=256, metavar="N", help="of each request")
    add("--runs", type=int, default=3, metavar="N", help="that are timed, after one that is not")
    add("--start-timeout", type=float, default=300, metavar="SECONDS", help="for loading and warming up")
    add("--run-timeout", type=float, default=90, metavar="SECONDS", help="for one run through a server")
    add("--save", type=Path, metavar="FILE", help="for every run's figures, as JSON")
    add("--logs", type=Path, metavar="FOLDER", help="for the servers' logs")
    return parser.parse_args()


def main() -> None:
    flags = _parse_flags()
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the children are ended.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    if flags.logs:
        flags.logs.mkdir(parents=True, exist_ok=True)
    records, failed = [], []
    with tempfile.TemporaryDirectory() as folder:
        setup = Setup(folder, flags.model, flags.workloads, flags.clients, flags.new_tokens, flags.runs)
        setup.write_model()
        for who in flags.parts:
            print(f"{who}: starting", flush=True)
            try:
                for record in (
                    time_generate(setup, flags) if who == "generate" else time_server(who, setup, flags)
                ):
                    records.append(record)
                    if flags.save:
                        flags.save.write_text(
                            json.dumps({"setup": asdict(setup), "records": records}, indent=1)
                        )
            except Exception:
                traceback.print_exc()
                failed.append(who)
    print(table(records), flush=True)
    if failed:
        sys.exit(f"FAILED: {', '.join(failed)}")


if __name__ == "__main__":
    main()
