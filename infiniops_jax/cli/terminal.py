"""Writes text from models and files so that a terminal shows it, and never obeys it."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from tqdm import tqdm

PROGRAM = "infiniops-jax"
# Every escape sequence starts with a C0 or C1 control character.
_ESCAPES = {
    code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
}


def visible(text: str) -> str:
    return text.translate(_ESCAPES)


def write(text: str) -> None:
    """To stdout, where a pipe or a file gets the exact text."""
    is_terminal = sys.stdout.isatty()
    with tqdm.external_write_mode() if is_terminal else nullcontext():
        print(visible(text) if is_terminal else text, end="", flush=True)


def log(message: str) -> None:
    """One line to stderr, above any progress bar."""
    with tqdm.get_lock():  # The engine's thread logs too, and `holding_stderr` replaces `sys.stderr`.
        tqdm.write(visible(message).partition("\n")[0], file=sys.stderr)


def say(message: str) -> None:
    log(f"{PROGRAM}: {message}")


class LogHandler(logging.Handler):
    """A logging handler that writes each record with `log`."""

    def emit(self, record: logging.LogRecord) -> None:
        log(record.getMessage())


@contextmanager
def holding_stderr() -> Iterator[None]:
    """Delays log lines and warnings until the block ends."""
    held = io.StringIO()
    with tqdm.get_lock():
        stderr, sys.stderr = sys.stderr, held
    try:
        yield
    finally:
        with tqdm.get_lock():
            sys.stderr = stderr
            stderr.write(held.getvalue())
