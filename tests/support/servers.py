"""Servers on loopback, plain HTTP clients for them, and a model that says what it is told to."""

import http.client
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

import jax.numpy as jnp
import numpy as np
import pytest

from infiniops_jax.llama import LLM, KVLayer
from infiniops_jax.server.access import Access
from support.checkpoints import END, edit_json, write_checkpoint

for needed in ("fastapi", "httptools", "llguidance", "openai", "prometheus_client", "uvicorn", "uvloop"):
    pytest.importorskip(needed)  # A GPU host runs the tests with the packages that it has.

NAME = "org/tiny"
PATIENCE = 120  # Seconds, after which a test that waits has failed.
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
# Few shapes, so that warming up is quick.
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 512, "kv_cache_tokens": 4096}
TOOL_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Use <tool_call>.\n{% endif %}{% for m in messages %}{{ m.role }}: "
    "{{ m.content or '' }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}\n\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


@dataclass
class Endpoint:
    """A running server."""

    url: str
    llm: LLM | None = None

    @cached_property
    def openai(self):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE)

    def connect(self):
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=PATIENCE)

    def send(self, path, body=None, headers=()):
        """Gives the connection, with the response unread. With a body, it is a POST."""
        connection, data = self.connect(), json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json", **dict(headers)}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, headers=()):
        return reply(self.send(path, body, headers))

    def metrics(self):
        status, text = self.call("/metrics")
        assert status == 200
        pairs = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
        return {name.removeprefix("infiniops_"): float(value) for name, value in pairs}

    def wait_for(self, **wanted):
        wait_until(lambda: wanted.items() <= self.metrics().items())

    def wait_until_idle(self):
        self.wait_for(open_requests=0, running_requests=0, waiting_requests=0, kv_cache_pages_in_use=0)


def reply(connection):
    """The status, and the JSON, a stream's events, or else the text."""
    with closing(connection):
        response = connection.getresponse()
        kind, text = response.getheader("Content-Type"), response.read().decode()
    if kind.startswith("text/event-stream"):
        *events, last, rest = text.split("\n\n")
        assert (last, rest) == ("data: [DONE]", "")
        return response.status, [json.loads(event.removeprefix("data: ")) for event in events]
    return response.status, json.loads(text) if kind == "application/json" else text


def assert_error(answer, status, param=None, text=""):
    assert answer[0] == status, answer
    error = answer[1]["error"]
    assert (set(error), error["param"]) == ({"message", "type", "param", "code"}, param), error
    assert text in error["message"]


def wait_until(is_true):
    deadline = time.monotonic() + PATIENCE
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(llm, api_key=None, **settings):
    from infiniops_jax.server.running import Server

    with Server(Access(api_key=api_key), 0, **settings) as server:
        server.serve(llm, NAME)
        yield Endpoint(server.url, llm)


@contextmanager
def command(*flags, **variables):
    """`infiniops-jax serve` in a process of its own. Gives the process as soon as it listens."""
    code = "import sys, _infiniops_jax_launcher as launcher; sys.exit(launcher.main())"
    arguments = [sys.executable, "-Pc", code, "serve", "--port=0", *map(str, flags)]
    with subprocess.Popen(
        arguments, env=os.environ | variables, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            line = next(line for line in process.stderr if line.startswith("Listening"))
            yield process, Endpoint(re.search(r"http://127\.0\.0\.1:\d+", line)[0])
        finally:
            process.kill()


@contextmanager
def held_after(llm, steps):
    """The engine takes that many more steps, and no other until the block ends. It still takes commands."""
    take_step, left = llm._engine.step, threading.Semaphore(steps)
    llm._thread.run(lambda: None)
    llm._engine.step = lambda: take_step() if left.acquire(timeout=0.002) else []
    try:
        yield
    finally:
        del llm._engine.step


class Reciter:
    """A model whose next token depends only on the position. Its weights are the logits."""

    vocab_size, context_length, kv_layers = 258, 1024, (KVLayer(1, 32),)

    def forward(self, weights, tokens, positions, kv):
        _, kv = kv.attend(0, *[jnp.zeros((len(tokens), 1, 32), jnp.float16)] * 3)
        return weights[positions], kv

    def logits(self, weights, hidden):
        return hidden


def reciter(folder):
    write_checkpoint(folder)
    edit_json(folder / "tokenizer_config.json", chat_template=TOOL_TEMPLATE)
    weights = np.zeros((Reciter.context_length, Reciter.vocab_size), np.float32)
    options = SMALL | {"max_model_len": None, "max_num_seqs": 2}
    return LLM.from_model(Reciter(), weights, folder, eos_token_ids=[END], **options)


def teach(llm, prompt_length, text, then=20.0):
    """Makes a `Reciter` follow a prompt of that length with `text`. `then` is the end token's logit."""
    tokens = llm.tokenizer.encode(text, add_special_tokens=False)
    weights, end = np.zeros(llm.weights.shape, np.float32), prompt_length - 1 + len(tokens)
    weights[np.arange(prompt_length - 1, end), tokens], weights[end:, END] = 20, then
    llm.update_weights(weights)
