"""A hub cache made by hand, and a process that has nothing else."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

NAME = "someone/model"


def write_cache(cache, folder):
    """As the hub's client lays it out: a snapshot of links into a folder of blobs."""
    root, commit = cache / f"models--{NAME.replace('/', '--')}", "1" * 40
    for name in ("blobs", "refs", f"snapshots/{commit}"):
        (root / name).mkdir(parents=True)
    (root / "refs/main").write_text(commit)
    for index, path in enumerate(folder.iterdir()):
        shutil.copy(path, root / f"blobs/{index}")
        (root / "snapshots" / commit / path.name).symlink_to(f"../../blobs/{index}")
    return cache


class _Down(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests += 1
        self.send_error(503)


@contextmanager
def _hub(state):
    if state == "unreachable":
        with socket.socket() as closed:  # Bound, so that the port is ours, but not listening.
            closed.bind(("127.0.0.1", 0))
            yield closed.getsockname()[1]
        return
    with HTTPServer(("127.0.0.1", 0), _Down) as server:
        server.requests = 0
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
        assert (server.requests == 0) == (state == "offline")


def run_without_hub(script, cache, state):
    """Its output, with the hub "offline" by choice, "unreachable" or "down". The client reads these once."""
    with _hub(state) as port:
        settings = {
            "HF_HOME": str(cache / "home"),
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": str(int(state == "offline")),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_ENDPOINT": f"http://127.0.0.1:{port}",
            "no_proxy": "127.0.0.1",
        }
        command = sys.executable, "-P", "-c", script
        return subprocess.check_output(command, env=os.environ | settings, text=True, timeout=120)
