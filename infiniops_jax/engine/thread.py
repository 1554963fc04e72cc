"""Runs the engine on a thread of its own, where Ctrl-C cannot leave it half-updated.

Python raises `KeyboardInterrupt` only in the main thread, between any two bytecodes. So a caller takes no
lock and changes no state of the engine. It puts commands on a `SimpleQueue`, which is one step of C code.
"""

import asyncio
import atexit
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from infiniops_jax.engine.core import Engine
from infiniops_jax.engine.jax_config import JaxConfig
from infiniops_jax.engine.request import Call, Request

T = TypeVar("T")
Condition = Callable[[], Any]
# A signal that another thread takes does not end a wait, so its handler runs only once the wait does.
_POLL_SECONDS = 0.1
_STOP = object()
_queues: dict[threading.Thread, SimpleQueue[Any]] = {}  # Of the threads that are running.


class _Waiter(NamedTuple):
    """A caller who sleeps until something is true of a call."""

    is_ready: Condition | None  # The call's end wakes it in any case.
    wake: Callable[[], None]


class _TicketRef(weakref.ref["Ticket"]):
    """A weak reference that is put on the queue when its ticket is dropped."""

    call: Call


class EngineThread:
    """An engine and its thread. The thread ends when this is dropped, or when Python exits.

    With `in_lockstep` it takes steps only while a caller waits, so that several processes take the same ones.
    """

    def __init__(self, engine: Engine, in_lockstep: bool) -> None:
        self.engine, self.in_lockstep = engine, in_lockstep
        self.commands: SimpleQueue[Any] = SimpleQueue()
        self._waiters: dict[Call, list[_Waiter]] = {}
        self._unclosed: set[Call] = set()
        self._tickets: dict[Call, _TicketRef] = {}  # A weak reference calls back only while it is kept.
        # The thread holds this weakly while it is idle, so that dropping an `LLM` frees its memory at once.
        arguments = weakref.ref(self, self.commands.put), self.commands, JaxConfig()
        self._thread = threading.Thread(target=_serve, args=arguments, name="infiniops-engine", daemon=True)
        _queues[self._thread] = self.commands
        self._thread.start()

    def run(self, function: Callable[[], T]) -> T:
        """Call it on the engine's thread, between two steps."""
        replies: SimpleQueue[tuple[Any, Exception | None]] = SimpleQueue()

        def command(_: EngineThread) -> None:
            try:
                replies.put((function(), None))
            except Exception as error:
                replies.put((None, error))

        self.commands.put(command)
        result, error = self.await_reply(replies)
        if error:
            raise error
        return result

    def await_reply(self, replies: SimpleQueue[T]) -> T:
        while self._thread in _queues:
            with suppress(Empty):
                return replies.get(timeout=_POLL_SECONDS)
        raise RuntimeError("The engine's thread has stopped.")

    # The rest runs on the engine's thread.

    def count_open_requests(self) -> int:
        """A stream is open until it is closed, even if it has been computed, so timing plays no part."""
        return sum(len(call.requests) for call in self._unclosed.union(self.engine.calls))

    def _has_work(self) -> bool:
        return bool(self.engine.calls) and (bool(self._waiters) or not self.in_lockstep)

    def _step(self) -> None:
        for call in self.engine.step():
            self._wake_the_ready(call)

    def _open(self, call: Call, until_closed: bool, ticket: _TicketRef) -> None:
        self._tickets[call] = ticket
        if until_closed:
            self._unclosed.add(call)
        self.engine.add(call)
        self._wake_the_ready(call)

    def _close(self, call: Call) -> None:
        self._unclosed.discard(call)
        self.engine.abort(call)
        self._wake_the_ready(call)

    def _add_waiter(self, call: Call, waiter: _Waiter) -> None:
        self._waiters.setdefault(call, []).append(waiter)
        self.engine.set_awaited(call, True)
        self._wake_the_ready(call)

    def _remove_waiter(self, call: Call, waiter: _Waiter) -> None:
        if waiter in self._waiters.get(call, ()):
            self._waiters[call].remove(waiter)
            if not self._waiters[call]:
                del self._waiters[call]
                self.engine.set_awaited(call, False)

    def _wake_the_ready(self, call: Call) -> None:
        if call in self.engine.calls:
            for waiter in self._waiters.get(call, ())[:]:
                if waiter.is_ready and waiter.is_ready():
                    self._remove_waiter(call, waiter)
                    waiter.wake()
            return
        if call not in self._unclosed:
            self._tickets.pop(call, None)  # There is nothing left to close, so dropping it need not wake us.
        for waiter in self._waiters.pop(call, ()):
            waiter.wake()


class Ticket:
    """A caller's hold on one call. Dropping it closes the call.

    Attributes:
        close: Aborts the requests that have not ended. It runs no bytecode, so Ctrl-C cannot cut it short.
    """

    def __init__(self, thread: EngineThread, requests: Sequence[Request]) -> None:
        self._thread, self.call = thread, Call(requests)
        self.close = partial(thread.commands.put, partial(EngineThread._close, call=self.call))

    def open(self, until_closed: bool = True) -> None:
        """Start the requests. Without `until_closed`, they stop counting as open once they have ended."""
        reference = _TicketRef(self, self._thread.commands.put)
        reference.call = self.call
        command = partial(EngineThread._open, call=self.call, until_closed=until_closed, ticket=reference)
        self._thread.commands.put(command)

    def wait(self, is_ready: Condition) -> None:
        """Until `is_ready()`, which must hold once the call has ended. Raises the error of a failed step."""
        if is_ready():
            return
        bell: SimpleQueue[None] = SimpleQueue()
        add, remove = self._commands_for(_Waiter(is_ready, partial(bell.put, None)))
        try:
            add()
            self._thread.await_reply(bell)
        except BaseException:
            remove()
            raise
        self._raise_unless(is_ready)

    async def wait_async(self, is_ready: Condition) -> None:
        self._require_own_pace()
        if is_ready():
            return
        with self.ringing(bell := asyncio.Event(), is_ready):
            await bell.wait()
        self._raise_unless(is_ready)

    @contextmanager
    def ringing(self, bell: asyncio.Event, is_ready: Condition | None = None) -> Iterator[None]:
        """Set `bell` once `is_ready()` or the call has ended. Until then, the call counts as awaited.

        The block may be left earlier only by an exception.
        """
        self._require_own_pace()
        loop = asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(bell.set)

        add, remove = self._commands_for(_Waiter(is_ready, wake))
        try:
            add()
            yield
        except BaseException:
            remove()
            raise

    def _require_own_pace(self) -> None:
        if self._thread.in_lockstep:
            raise RuntimeError(
                "A model that is sharded over several processes cannot be awaited with asyncio, because "
                "each process would take other steps. Use the blocking calls."
            )

    def _commands_for(self, waiter: _Waiter) -> list[Callable[[], None]]:
        return [
            partial(self._thread.commands.put, partial(method, call=self.call, waiter=waiter))
            for method in (EngineThread._add_waiter, EngineThread._remove_waiter)
        ]

    def _raise_unless(self, is_ready: Condition) -> None:
        if not is_ready():
            assert self.call.error
            raise self.call.error


def _serve(owner: weakref.ref[EngineThread], commands: SimpleQueue[Any], config: JaxConfig) -> None:
    def take_step() -> bool:
        if (thread := owner()) and commands.empty() and thread._has_work():
            thread._step()
            return True
        return False

    def run_command(command: Any) -> bool:
        if command is _STOP or not (thread := owner()):
            return False
        if isinstance(command, _TicketRef):
            thread._close(command.call)
        else:
            command(thread)
        return True

    try:
        with config.applied():
            while take_step() or run_command(commands.get()):
                pass
    finally:
        del _queues[threading.current_thread()]


@atexit.register
def _stop_threads() -> None:
    """A daemon thread that is inside XLA when Python finalises would abort the process."""
    running = _queues.copy()
    for commands in running.values():
        commands.put(_STOP)
    for thread in running:
        if thread.is_alive():
            thread.join()
