"""One engine with one model in a process of its own: that process's program, and the parent's handle.

The process imports the engine, then waits for a line on stdin before it loads the model, and for another
before it is timed. It writes each record to stdout as a line of JSON, and the engine's log to stderr.
"""

import importlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from engine_experts import experts_read
from engine_work import MEMORY, MODELS, START_UP, Record, failure, measure, selected

_EXIT_SECONDS = 15


class EngineProcess:
    """Whatever the process does, no method waits longer than it is told to, or raises."""

    def __init__(self, engine: str, model: str, works: Sequence[str]) -> None:
        self._label = {"model": model, "who": engine}
        self._is_stopped = False
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._process = subprocess.Popen(
            [sys.executable, __file__, engine, model, *works],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            process_group=0,  # vLLM has a child process, which holds the GPU's memory.
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        threading.Thread(target=self._kill_orphans, daemon=True).start()

    def begin_loading(self) -> None:
        self._proceed()

    def start_up(self, deadline: float) -> Record:
        """Waits for the model to load, until `deadline` on `time.monotonic`. A failure stops the process."""
        record = self._next(START_UP, max(deadline - time.monotonic(), 0))
        if "error" in record:
            self.stop()
        return record

    def figures(self, timeout: float) -> Iterator[Record]:
        """Times the work, and lets the process end. `timeout` is for each figure."""
        self._proceed()
        while not self._is_stopped:
            if "work" in (record := self._next("the rest", timeout)):
                yield record
            else:
                self.stop(_EXIT_SECONDS)

    def stop(self, grace_seconds: float = 0) -> None:
        """Returns when the process and its children have ended, and so have freed the GPU."""
        if self._is_stopped:
            return
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        self._kill()
        self._reader.join(_EXIT_SECONDS)  # The pipe closes with the last process that has inherited it.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._is_stopped = True

    def _next(self, work: str, timeout: float) -> Record:
        try:
            line = self._lines.get(timeout=timeout)
        except queue.Empty:
            self.stop()
            return self._label | {"work": work, "error": "timed out"}
        if not line:
            self.stop(_EXIT_SECONDS)
            return self._label | {"work": work, "error": f"exit status {self._process.returncode}"}
        return self._label | json.loads(line)

    def _proceed(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):  # `_next` reports a process that has ended.
            self._process.stdin.write(b"\n")

    def _read(self) -> None:
        for line in self._process.stdout or ():
            self._lines.put(line)
        self._lines.put(b"")

    def _kill_orphans(self) -> None:
        self._process.wait()
        self._kill()

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)


def _wait_for_parent() -> None:
    if not sys.stdin.readline():
        sys.exit("The parent process has ended.")


def main(engine_name: str, model: str, *works: str) -> None:
    records = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to stdout.

    def send(record: Record) -> None:
        print(json.dumps(record), file=records, flush=True)

    stage = START_UP
    try:
        start = time.perf_counter()
        engine = importlib.import_module(f"engine_{engine_name}")
        import_seconds = time.perf_counter() - start
        _wait_for_parent()
        start = time.perf_counter()
        with engine.started(model) as started:
            seconds = import_seconds + time.perf_counter() - start
            send({"work": START_UP, "seconds": seconds, "versions": engine.versions()})
            stage = "the rest"
            _wait_for_parent()
            for record in measure(started.generate, selected(model, works)):
                send(record)
            if MODELS[model].has_experts:
                for record in experts_read(started, selected(model, works)):
                    send(record)
                if engine_name == "ours":
                    send({"work": MEMORY, "bytes_per_s": engine.bandwidth()})
            send({})  # There are no more.
    except Exception as error:
        send(failure(stage, error))


if __name__ == "__main__":
    main(*sys.argv[1:])
