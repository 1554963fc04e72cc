"""Serve a model over HTTP, with OpenAI's API."""

import argparse
import gc
import importlib.util
import os
import resource
import sys
from contextlib import suppress

from infiniops_jax.cli.flags import add_load_format_flag, add_model_flags, load_model, positive
from infiniops_jax.cli.interrupts import Interrupted, Interrupts
from infiniops_jax.cli.terminal import log
from infiniops_jax.server.access import KEY_VARIABLE, Access
from infiniops_jax.server.limits import DEFAULT_MAX_OPEN_REQUESTS

_EXTRA = ("fastapi", "httptools", "prometheus_client", "uvicorn", "uvloop")
# The engine's thread waits this long for the GIL after each call into JAX, while another thread is busy
# with a chat template. Python's own 5 ms is about a whole step.
_SWITCH_SECONDS = 0.0005


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    parser.add_argument("--tokenizer", help="a hub name or a folder (default: the model's own)")
    add_load_format_flag(parser)
    parser.add_argument("--served-model-name", metavar="NAME", help="what clients call it (default: --model)")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=_port, default=8000, help="0 picks a free one (default: %(default)s)")
    key = parser.add_mutually_exclusive_group()
    key.add_argument("--api-key", metavar="KEY", help=f"what clients must send (default: ${KEY_VARIABLE})")
    key.add_argument("--no-api-key", action="store_true", help="ask for no key, whatever the address")
    parser.add_argument(
        "--max-open-requests",
        type=positive,
        default=DEFAULT_MAX_OPEN_REQUESTS,
        metavar="N",
        help="the most requests that run or wait, past which clients get a 429 (default: %(default)s)",
    )
    parser.add_argument(
        "--warm-up-length",
        type=positive,
        metavar="N",
        help="compile ahead for sequences of up to N tokens (default: 4096 on a GPU, 1024 on a CPU)",
    )


def run(flags: argparse.Namespace) -> int:
    key = os.environ.get(KEY_VARIABLE) if flags.api_key is None and not flags.no_api_key else flags.api_key
    access = Access(flags.host, key, flags.no_api_key)
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise RuntimeError(
            f"The server needs {', '.join(missing)}. Install infiniops-jax with the extra `serve`."
        )
    from infiniops_jax.server.running import Server

    name = flags.served_model_name or flags.model
    # The server's block is the inner one, so that a later signal can end its wait for open requests.
    with (
        suppress(Interrupted),
        Interrupts() as interrupts,
        Server(access, flags.port, flags.max_open_requests) as server,
        interrupts.allowed(),
    ):
        log(f"Listening on {server.url}, and not healthy until the model has loaded and warmed up.")
        llm = load_model(flags, tokenizer=flags.tokenizer, load_format=flags.load_format)
        server.serve(llm, name, flags.warm_up_length)
        _tune_process()
        log(f"Serving {name} at {server.url}/v1")
        server.wait()
        raise RuntimeError("The server's thread has stopped.")
    return 0


def _tune_process() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # Or each full collection would pause all streams while it visits JAX's objects.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # A connection is an open file.


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, got {text!r}")
    return int(text)
