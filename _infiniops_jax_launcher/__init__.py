"""Starts the `infiniops-jax` command. It is outside `infiniops_jax`, since importing that imports JAX."""

import os
import signal


def main() -> int:
    # Ctrl-C just exits, except where the command has something to save or to clean up. An exception
    # would print a traceback from an import, or be lost in one of JAX's callbacks.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))

    from infiniops_jax import cli

    return cli.main()
