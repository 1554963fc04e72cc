"""The `infiniops-jax` command."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from infiniops_jax.cli import bench, generate, info

_PROGRAM = "infiniops-jax"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: object) -> None:
        # An abbreviation would stop working when a flag is added.
        super().__init__(allow_abbrev=False, **settings)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog=_PROGRAM, description="LLM inference on JAX.")
    commands = parser.add_subparsers(required=True, metavar="{generate,bench,info}")
    for name, command in {"generate": generate, "bench": bench, "info": info}.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)

    progress, handler = logging.getLogger("infiniops_jax.llama"), logging.StreamHandler()
    progress.setLevel(logging.INFO)
    progress.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return options.run(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # Whoever reads stdout has had enough, and Python would flush it again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        is_memory = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        _say(f"error: {'too little device memory. ' if is_memory else ''}{error}")
        return 1
    finally:
        progress.removeHandler(handler)


def _say(message: str) -> None:
    print(f"{_PROGRAM}: {message.splitlines()[0]}", file=sys.stderr)
