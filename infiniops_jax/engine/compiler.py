"""Compiles the steps that are expected on other threads, while the device works.

Tracing is Python, so one thread does it at a time: more would only take the GIL from the engine's thread.
XLA's part releases the GIL, and runs for several steps at once.
"""

import atexit
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

import jax

from infiniops_jax.engine.jax_config import JaxConfig

Key = TypeVar("Key", bound=Hashable)
Programs = list[jax.stages.Compiled]

_logger = logging.getLogger("infiniops_jax.llama")
_MOST_THREADS = 6
_threads: set[threading.Thread] = set()  # Of all compilers.
_is_exiting = threading.Event()


class _Compiled(NamedTuple):
    programs: Programs
    trace_seconds: float
    xla_seconds: float


class Compiler(Generic[Key]):
    """A cache of compiled programs. Only one thread calls it, and its own threads end when they are idle.

    Attributes:
        ready: What `get` has given.
    """

    def __init__(self, lower: Callable[[Key], Sequence[jax.stages.Lowered]], uses_threads: bool) -> None:
        self._lower, self._config = lower, JaxConfig()
        self._most_threads = _MOST_THREADS if uses_threads else 0
        self.ready: dict[Key, Programs] = {}
        self._changed = threading.Condition()  # It guards the rest.
        self._expected: deque[Key] = deque()
        self._begun: dict[Key, Future[_Compiled]] = {}
        self._is_tracing, self._thread_count = False, 0

    def expect(self, keys: Sequence[Key]) -> None:
        """Compile these in order, in place of those that were expected and have not begun."""
        with self._changed:
            self._expected = deque(
                key for key in dict.fromkeys(keys) if key not in self.ready and key not in self._begun
            )
            self._changed.notify_all()
            wanted = len(self._expected) + len(self._begun) if self._expected else 0
            with suppress(RuntimeError):  # Python may refuse a thread while it exits. `get` needs none.
                while self._thread_count < min(wanted, self._most_threads):
                    threading.Thread(target=self._work, name="infiniops-compiler", daemon=True).start()
                    self._thread_count += 1

    def get(self, key: Key) -> Programs:
        """Wait for it, or compile it here. An error is raised here alone, and the next call tries again."""
        if key in self.ready:
            return self.ready[key]
        with self._changed:
            ahead = self._begun.get(key)
        has_failed = ahead and ahead.exception()  # It waits for the end.
        with self._changed:
            if has_failed:
                del self._begun[key]  # Its cause, such as a lack of memory, may have passed.
            if key not in self._begun:
                self._expected = deque([key, *(other for other in self._expected if other != key)])
            self._changed.wait_for(lambda: key in self._begun or not self._is_tracing)
            claimed = None if key in self._begun else self._claim()
        if claimed:
            self._compile(*claimed)
        with self._changed:
            future = self._begun.pop(key)
        self.ready[key], *seconds = future.result()
        # Not by the thread that compiled it, which may outlast the call and what its caller prints last.
        _logger.info("Compiling %s took %.2f s to trace and %.2f s in XLA", key, *seconds)
        return self.ready[key]

    def forget(self, is_stale: Callable[[Key], bool]) -> None:
        self.ready = {key: programs for key, programs in self.ready.items() if not is_stale(key)}
        with self._changed:
            self._begun = {key: future for key, future in self._begun.items() if not is_stale(key)}

    def _work(self) -> None:
        _threads.add(threading.current_thread())
        try:
            with self._config.applied():
                while claimed := self._await_turn():
                    self._compile(*claimed)
        finally:
            _threads.discard(threading.current_thread())

    def _await_turn(self) -> tuple[Key, Future[_Compiled]] | None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._is_tracing and self._expected))
            if self._expected and not _is_exiting.is_set():
                return self._claim()
            self._thread_count -= 1
            return None

    def _claim(self) -> tuple[Key, Future[_Compiled]]:
        key, self._is_tracing = self._expected.popleft(), True
        self._begun[key] = Future()
        self._changed.notify_all()
        return key, self._begun[key]

    def _compile(self, key: Key, future: Future[_Compiled]) -> None:
        try:
            start = time.perf_counter()
            lowered = self._trace(key)
            traced = time.perf_counter()
            programs = [each.compile() for each in lowered]
        except BaseException as error:  # A model's own code may raise anything.
            future.set_exception(error)
        else:
            future.set_result(_Compiled(programs, traced - start, time.perf_counter() - traced))

    def _trace(self, key: Key) -> Sequence[jax.stages.Lowered]:
        try:
            return self._lower(key)
        finally:
            with self._changed:
                self._is_tracing = False
                self._changed.notify_all()


@atexit.register
def _stop_threads() -> None:
    """A daemon thread that is inside XLA when Python finalises would abort the process."""
    _is_exiting.set()
    for thread in _threads.copy():
        thread.join()
