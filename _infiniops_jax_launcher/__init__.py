"""Starts the `infiniops-jax` command. It is outside `infiniops_jax`, since importing that imports JAX."""

import os
import signal


def main() -> int:
    # Until there are answers to save, Ctrl-C just exits. An exception would print a traceback from an
    # import, or be lost in one of JAX's callbacks.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))

    from infiniops_jax import cli

    return cli.main()
