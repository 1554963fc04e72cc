"""Lets Ctrl-C and `kill` stop the wait for a result, but not the writing of one."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

T = TypeVar("T")
# `timeout` and impatient users signal twice. A later signal means that the output is stuck.
_GRACE_SECONDS = 2


class Interrupted(KeyboardInterrupt):
    """The exception for SIGINT or SIGTERM."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


class Interrupts:
    """A block in which a signal raises `Interrupted` where that is allowed, or else at the block's end."""

    def __enter__(self) -> Self:
        self._signal_number, self._deadline, self._is_allowed = 0, 0.0, False
        self._previous_hook, sys.unraisablehook = sys.unraisablehook, self._raise_again
        self._previous_handlers = {
            number: signal.signal(number, self._handle)
            for number in (signal.SIGINT, signal.SIGTERM)
            if threading.current_thread() is threading.main_thread()
            and signal.getsignal(number) is not signal.SIG_IGN
        }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        sys.unraisablehook = self._previous_hook
        self._raise_if_signalled()  # Also in place of whatever error native code made of it.

    @contextmanager
    def allowed(self) -> Iterator[None]:
        try:
            self._is_allowed = True
            self._raise_if_signalled()
            yield
        finally:
            self._is_allowed = False

    def allowed_in(self, items: Iterator[T]) -> Iterator[T]:
        """Allowed during the wait for each item, and not while the caller works on it."""
        while True:
            try:
                with self.allowed():
                    item = next(items)
            except StopIteration:
                return
            yield item

    def _handle(self, number: int, _: object) -> None:
        if not self._signal_number:
            self._signal_number, self._deadline = number, time.monotonic() + _GRACE_SECONDS
        if self._is_allowed or time.monotonic() > self._deadline:
            self._is_allowed = False
            self._raise_if_signalled()

    def _raise_if_signalled(self) -> None:
        if self._signal_number:
            raise Interrupted(self._signal_number)

    def _raise_again(self, unraisable: Any) -> None:
        """Python prints and drops an exception in a callback of the collector, and JAX has one."""
        if not isinstance(unraisable.exc_value, Interrupted):
            self._previous_hook(unraisable)
            return
        self._deadline = 0
        timer = threading.Timer(0.05, os.kill, [os.getpid(), self._signal_number])
        timer.daemon = True
        timer.start()
