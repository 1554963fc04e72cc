"""Starts our server or vLLM's on loopback, watches it from outside, and always ends it."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from engine_work import VLLM_VARIABLES
from server_clients import HOST
from server_work import Setup

MODEL_NAME = "model"
_EXIT_SECONDS = 15
_COUNTERS = {
    "prefix_cache_hits": ("infiniops_prefix_cache_hits_total", "vllm:prefix_cache_hits_total"),
    "preemptions": ("infiniops_preemptions_total", "vllm:num_preemptions_total"),
}


def _group_cpu_seconds(group: int) -> list[float]:
    """For each live process of the group. vLLM's engine is a second one."""
    seconds = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # It has just ended.
            state, _, own_group, *rest = path.read_text().rpartition(")")[2].split()
            if int(own_group) == group and state != "Z":
                seconds.append((int(rest[8]) + int(rest[9])) / os.sysconf("SC_CLK_TCK"))
    return seconds


@contextmanager
def python(
    arguments: Sequence[str], defaults: Mapping[str, str], log: IO[bytes] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """At the block's end, the process and its children have ended, and so have freed the GPU."""
    command, variables = [sys.executable, *arguments], {**defaults, **os.environ, "PYTHONUNBUFFERED": "1"}
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, process_group=0
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        deadline = time.monotonic() + _EXIT_SECONDS
        while (process.poll() is None or _group_cpu_seconds(process.pid)) and time.monotonic() < deadline:
            time.sleep(0.05)


def jax_variables(setup: Setup) -> dict[str, str]:
    """An empty compilation cache, so that the server starts cold, and `generate` then compiles little."""
    return {
        "JAX_COMPILATION_CACHE_DIR": f"{setup.folder}/compiled",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def _command(who: str, setup: Setup, port: int) -> tuple[list[str], dict[str, str]]:
    flags = [f"--model={setup.folder}", f"--tokenizer={setup.folder}", "--load-format=dummy"]
    flags += [f"--host={HOST}", f"--port={port}", f"--served-model-name={MODEL_NAME}"]
    flags += [f"--max-num-seqs={setup.clients}"]
    if who == "vllm":
        flags += [f"--kv-cache-memory-bytes={setup.kv_cache_bytes}", "--gpu-memory-utilization=0.05"]
        flags += ["--no-enable-prefix-caching", "--disable-uvicorn-access-log"]
        return ["-Pm", "vllm.entrypoints.openai.api_server", *flags], VLLM_VARIABLES
    flags += [
        f"--kv-cache-tokens={setup.kv_cache_tokens}",
        f"--warm-up-length={setup.longest}",
        "--no-api-key",
    ]
    program = "import sys, _infiniops_jax_launcher as launcher; sys.exit(launcher.main())"  # `infiniops-jax`
    return ["-Pc", program, "serve", *flags], jax_variables(setup)


@dataclass
class Server:
    who: str
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    def wait_until_healthy(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            if (status := self.process.poll()) is not None:
                raise RuntimeError(f"The server has ended with status {status}.")
            with suppress(OSError):
                if self._get("/health")[0] == 200:
                    return
            time.sleep(0.1)
        raise TimeoutError(f"The server was not healthy after {timeout} seconds.")

    def cpu_seconds(self) -> float:
        return sum(_group_cpu_seconds(self.process.pid))

    def counts(self) -> dict[str, float]:
        """Of the things that would make a comparison unfair."""
        lines = self._get("/metrics")[1].splitlines()
        counts = {
            name: sum((float(line.split()[-1]) for line in lines if line.startswith(metrics)), 0.0)
            for name, metrics in _COUNTERS.items()
        }
        return (
            counts if self.who == "vllm" else counts | {"compiles": self.log.read_bytes().count(b"Compiling")}
        )

    def _get(self, path: str) -> tuple[int, str]:
        with closing(http.client.HTTPConnection(HOST, self.port, timeout=10)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()


@contextmanager
def started(who: str, setup: Setup, log: Path) -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("wb") as file, python(*_command(who, setup, port), file) as process:
        try:
            yield Server(who, process, port, log)
        except Exception:
            print(f"The end of {log}:\n{log.read_text(errors='replace')[-3000:]}", file=sys.stderr)
            raise
