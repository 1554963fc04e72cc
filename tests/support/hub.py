"""A mock of the Hugging Face hub, a cache made by hand, and a process that has nothing else."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

NAME = "someone/model"


def write_cache(cache, folder):
    """As the hub's client lays out a whole repository: a snapshot of links into a folder of blobs."""
    root, commit = cache / f"models--{NAME.replace('/', '--')}", "1" * 40
    for name in ("blobs", "refs", f"snapshots/{commit}"):
        (root / name).mkdir(parents=True)
    (root / "refs/main").write_text(commit)
    (root / "snapshots" / commit / ".gitattributes").touch()
    for index, path in enumerate(folder.iterdir()):
        shutil.copy(path, root / f"blobs/{index}")
        (root / "snapshots" / commit / path.name).symlink_to(f"../../blobs/{index}")
    return cache


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answer(self.command, unquote(urlsplit(self.path).path))
        if status is None:
            return
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class MockHub(HTTPServer):
    """Serves the model `NAME` on loopback, within a `with`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.branches, self.requests = {}, {}, []
        self.mirror_status = None  # A mirror gives this for all that it lacks, with no reason.
        self.refuse = lambda method, path: None  # Or a status and headers. A status of None hangs up.

    def __enter__(self):
        Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def push(self, folder, branch="main"):
        paths = (path for path in folder.rglob("*") if path.is_file())
        commit = self.branches[branch] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        return commit

    def answer(self, method, path):
        self.requests.append(path)
        if refusal := self.refuse(method, path):
            return *refusal, b""
        if path.startswith(f"/api/models/{NAME}") and not self.mirror_status:
            return 200, {}, json.dumps(self._describe_main(as_tree="/tree/" in path)).encode()
        if not path.startswith(f"/{NAME}/resolve/"):
            return self._lack("RepoNotFound")
        revision, filename = path.removeprefix(f"/{NAME}/resolve/").split("/", 1)
        if (commit := self.branches.get(revision, revision)) not in self.commits:
            return self._lack("RevisionNotFound")
        if (body := self.commits[commit].get(filename)) is None:
            return self._lack("EntryNotFound", **{"X-Repo-Commit": commit})
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body

    def _describe_main(self, as_tree):
        commit = self.branches["main"]
        files = self.commits[commit].items()
        tree = [{"type": "file", "path": name, "size": len(body), "oid": commit} for name, body in files]
        return tree if as_tree else {"id": NAME, "sha": commit}

    def _lack(self, code, **headers):
        return (
            (self.mirror_status, {}, b"")
            if self.mirror_status
            else (404, headers | {"X-Error-Code": code}, b"")
        )


@contextmanager
def closed_port():
    with socket.socket() as closed:  # Bound, so that the port is ours, but not listening.
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


@contextmanager
def _hub(state):
    if state == "unreachable":
        with closed_port() as port:
            yield port
        return
    with MockHub() as hub:
        hub.refuse = lambda *_: (503, {})
        yield hub.server_port
    assert (not hub.requests) == (state == "offline")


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
