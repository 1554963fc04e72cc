"""The `infiniops-jax` command."""

import argparse
import importlib.metadata
import logging
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import NoReturn

from tqdm import tqdm

from infiniops_jax.cli import bench, generate, info, serve
from infiniops_jax.cli.interrupts import Interrupted
from infiniops_jax.cli.terminal import PROGRAM, LogHandler, say, visible


class _Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line."""

    def __init__(self, **settings: object) -> None:
        # An abbreviation would stop working when a flag is added.
        super().__init__(allow_abbrev=False, **settings)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {visible(message)} (see --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog=PROGRAM, description="LLM inference on JAX.")
    version = f"{PROGRAM} {importlib.metadata.version('infiniops-jax')}"
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True, metavar="{generate,serve,bench,info}")
    for name, command in {"generate": generate, "serve": serve, "bench": bench, "info": info}.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)

    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which an abrupt exit can leak with a warning.
    progress, handler = logging.getLogger("infiniops_jax.llama"), LogHandler()
    progress.setLevel(logging.INFO)
    progress.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            return options.run(options)
    except Interrupted as interrupt:
        return 128 + interrupt.signal_number
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # Whoever reads stdout has had enough, and Python would flush it again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        is_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        say(f"error: {'too little device memory. ' if is_memory else ''}{error}")
        return 1
    finally:
        progress.removeHandler(handler)
