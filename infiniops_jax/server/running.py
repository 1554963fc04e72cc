"""Listens on a socket, and runs the routes on a thread of their own."""

import socket
import threading
from typing import Self

import jax
import uvicorn

from infiniops_jax.llama import LLM
from infiniops_jax.server import limits
from infiniops_jax.server.access import Access
from infiniops_jax.server.routes import Routes
from infiniops_jax.server.served_model import ServedModel

_BACKLOG = 2048
# Longer than the 5 seconds for which the `openai` client keeps an idle connection, or a request could
# be sent on one that we are just closing.
_KEEP_ALIVE_SECONDS = 75
# A signal that another thread takes does not end a wait, so its handler runs only once the wait does.
_POLL_SECONDS = 0.1


class Server:
    """A server that listens from the start of its `with` block, and answers 503 until `serve` has run.

    At the block's end it takes no more requests, and waits for the open ones.
    """

    def __init__(
        self, access: Access, port: int, max_open_requests: int = limits.DEFAULT_MAX_OPEN_REQUESTS
    ) -> None:
        if (count := jax.process_count()) > 1:
            raise RuntimeError(
                f"The server runs in one process, and JAX has {count}. They would all have to get the same "
                "requests at the same step. One process can shard the model over all of its own devices."
            )
        self._routes = Routes(access, max_open_requests)
        config = uvicorn.Config(
            self._routes.app,
            http="httptools",
            loop="uvloop",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._uvicorn, listener = uvicorn.Server(config), _listen(access.host, port)
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._thread = threading.Thread(target=self._run, args=[listener], name="infiniops-http", daemon=True)
        # Before Python 3.13, a signal that interrupts `join` makes the thread look as if it had ended.
        self._has_ended = threading.Event()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._uvicorn.should_exit = True
        self.wait()

    def serve(self, llm: LLM, name: str, warm_up_length: int | None = None) -> None:
        """Warm the model up, and then take requests for it under `name`."""
        model = ServedModel(llm, name)
        llm.sampling_defaults()  # A bad value in the checkpoint's file would otherwise fail each request.
        llm.warm_up(warm_up_length)
        model.tokenizer.decode(range(llm.model.vocab_size))  # A token's first decoding is many times slower.
        self._routes.model = model

    def wait(self) -> None:
        while not self._has_ended.wait(_POLL_SECONDS):
            pass

    def _run(self, listener: socket.socket) -> None:
        try:
            self._uvicorn.run([listener])
        finally:
            self._has_ended.set()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise OSError(f"Cannot listen on port {port} of {host}: {error.strerror}.") from None
    # Connections inherit these. Without the second, a client that never reads would hold up a shutdown.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(limits.STALL_SECONDS * 1000))
    return listener
