"""Clients that leave, lag or fail, and the server's start and end."""

import json
import math
import signal
import socket
import threading
from contextlib import ExitStack, closing, suppress

import pytest

from infiniops_jax.llama import LLM
from infiniops_jax.server import limits
from infiniops_jax.server.access import KEY_VARIABLE, Access
from support.servers import (
    CHAT,
    COMPLETIONS,
    HELLO,
    NAME,
    PATIENCE,
    SMALL,
    Endpoint,
    assert_error,
    command,
    held_after,
    reply,
    serving,
    teach,
    wait_until,
)
from support.traffic import Traffic

SHORT = {"prompt": "a", "max_tokens": 2}
LONG = {"prompt": "a", "max_tokens": 400, "ignore_eos": True}
ABORTED = 'finished_requests_total{reason="abort"}'


class Gate:
    """Makes a method wait in its first call until `open` is set."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.open, method = threading.Event(), threading.Event(), getattr(owner, name)

        def waiting(*arguments, **keywords):
            if not self.reached.is_set():
                self.reached.set()
                self.open.wait(2 * PATIENCE)
            return method(*arguments, **keywords)

        monkeypatch.setattr(owner, name, waiting)


def test_it_is_healthy_only_once_it_has_warmed_up(server, monkeypatch):
    from infiniops_jax.server.running import Server

    gate = Gate(monkeypatch, server.llm, "warm_up")
    with Server(Access(), 0) as own:
        endpoint, starter = Endpoint(own.url), threading.Thread(target=own.serve, args=(server.llm, NAME))
        starter.start()
        assert gate.reached.wait(PATIENCE)
        early = [endpoint.call("/health"), endpoint.call(COMPLETIONS, SHORT)]
        gate.open.set()
        starter.join()
        for answer in early:
            assert_error(answer, 503)
        assert endpoint.call("/health")[0] == 200


def test_tokens_are_sent_while_the_request_runs(server):
    with (
        held_after(server.llm, 3),
        closing(server.send(COMPLETIONS, LONG | {"stream": True, "logprobs": 0})) as own,
    ):
        first = json.loads(own.getresponse().readline().removeprefix(b"data: "))["choices"][0]
        assert (1 <= len(first["logprobs"]["tokens"]) <= 3, first["finish_reason"]) == (True, None)
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_requests(server, stream):
    before = server.metrics().get(ABORTED, 0)
    with held_after(server.llm, 3):  # So the requests can end in no other way.
        with closing(server.send(COMPLETIONS, LONG | {"prompt": ["a"] * 6, "stream": stream})):
            wait_until(lambda: server.llm.stats().kv_cache_pages_in_use)
            wait_until(lambda: len(server.llm._thread._waiters) == 6)
        server.wait_until_idle()
    assert server.metrics()[ABORTED] == before + 6


def test_a_slow_template_delays_nobody_and_its_client_may_leave(server, monkeypatch):
    gate = Gate(monkeypatch, server.llm, "submit")
    with closing(server.send(CHAT, {"messages": HELLO})):
        assert gate.reached.wait(PATIENCE)
        assert server.call(COMPLETIONS, SHORT)[0] == 200
    server.wait_until_idle()
    opened = Gate(monkeypatch, server.llm._engine, "add")
    opened.open.set()
    with held_after(server.llm, 0):
        gate.open.set()
        assert opened.reached.wait(PATIENCE)
        server.llm._thread.run(lambda: None)
        server.wait_until_idle()


@pytest.mark.parametrize(
    "slow",
    [{"prompt": "a" * 3000}, {"prompt": ["a"] * 5}, {"structured_outputs": {"regex": "a"}}],
    ids=["long", "many", "grammar"],
)
def test_a_completion_that_may_be_slow_to_start_delays_nobody(server, monkeypatch, slow):
    gate = Gate(monkeypatch, server.llm, "submit")
    with closing(server.send(COMPLETIONS, SHORT | slow)):
        assert gate.reached.wait(PATIENCE)
        assert server.call(COMPLETIONS, SHORT)[0] == 200
    gate.open.set()
    server.wait_until_idle()


def test_more_streams_than_rows_take_turns_with_no_preemption_and_no_compile(server, caplog):
    before = server.llm.stats().preemptions
    with caplog.at_level("INFO", "infiniops_jax.llama"):
        bodies = [
            LONG | {"prompt": "a" * 9 * i, "max_tokens": 40, "temperature": i % 2} for i in range(1, 13)
        ]
        answers = list(map(reply, [server.send(COMPLETIONS, body | {"stream": True}) for body in bodies]))
    assert [events[-1]["choices"][0]["finish_reason"] for _, events in answers] == ["length"] * 12
    assert (server.llm.stats().preemptions - before, caplog.messages) == (0, [])


def stalled_stream(endpoint):
    """A connection whose answer is far more than the kernel's buffers hold."""
    connection = endpoint.connect()
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
    connection.sock.settimeout(PATIENCE)
    connection.sock.connect((connection.host, connection.port))
    # Each choice echoes the prompt, and a control character takes 6 bytes in JSON.
    body = {"prompt": ["\x01" * 500] * 32, "n": 64, "echo": True, "max_tokens": 0, "stream": True}
    connection.request("POST", COMPLETIONS, json.dumps(body), {"Content-Type": "application/json"})
    return connection


def test_a_slow_reader_delays_nobody_and_loses_nothing(server):
    ended = 'finished_requests_total{reason="length"}'
    before = server.metrics().get(ended, 0)
    slow = stalled_stream(server)
    server.wait_for(**{ended: before + 2048})
    assert server.call(COMPLETIONS, SHORT)[0] == 200
    assert sorted(event["choices"][0]["index"] for event in reply(slow)[1]) == list(range(2048))


def test_a_client_that_never_reads_does_not_hold_up_the_end(server, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.5)
    with ExitStack() as running:
        own = running.enter_context(serving(server.llm))
        with closing(stalled_stream(own)) as stalled:
            own.wait_for(**{'finished_requests_total{reason="length"}': 2048})
            ending = threading.Thread(target=running.close)
            ending.start()
            ending.join(PATIENCE)
            assert not ending.is_alive()
            with pytest.raises(ConnectionError):
                reply(stalled)


def test_a_request_that_fails_gets_an_error_whole_or_streamed(reciting):
    import openai

    teach(reciting.llm, 2, "Fine", then=math.nan)
    assert_error(reciting.call(COMPLETIONS, {"prompt": "a"}), 500, None, "not finite")
    with pytest.raises(openai.APIError, match="not finite"):
        list(reciting.openai.completions.create(model=NAME, prompt="a", stream=True))
    assert reciting.call(COMPLETIONS, SHORT)[1]["choices"][0]["text"] == "Fi"


def test_a_step_that_fails_is_a_500_and_the_server_goes_on(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(server.llm._runner, "launch", lambda *_: 1 / 0)
        assert_error(server.call(COMPLETIONS, SHORT), 500, None, "division by zero")
    with monkeypatch.context() as patch:
        patch.setattr(server.llm, "submit", lambda *_, **__: 1 / 0)
        assert_error(server.call(COMPLETIONS, SHORT), 500, None, "Its log says why")
    assert server.call(COMPLETIONS, SHORT)[0] == 200


def test_metrics_count_what_was_served(server):
    with serving(server.llm) as own:
        own.call(COMPLETIONS, {"prompt": ["ab", "c"], "max_tokens": 5, "n": 2, "ignore_eos": True})
        own.call(COMPLETIONS, {})
        expected = {
            "prompt_tokens_total": 5,
            "generated_tokens_total": 20,
            'finished_requests_total{reason="length"}': 4,
            'http_responses_total{status="200"}': 1,
            'http_responses_total{status="400"}': 1,
            "first_token_seconds_count": 2,
            "request_seconds_count": 4,
            "kv_cache_pages": 4096 // 16,
        }
        metrics = own.metrics()
    assert {name: metrics[name] for name in expected} == expected


def test_metrics_count_the_drafts(folder):
    body = {"prompt": "ab", "max_tokens": 9, "ignore_eos": True}
    config = {"model": folder, "num_speculative_tokens": 1, "adaptive": False}
    options = SMALL | {"max_num_seqs": 1, "max_model_len": 32, "implementation": "cpu"}
    with serving(LLM(folder, speculative_config=config, **options)) as own:
        assert own.call(COMPLETIONS, body)[0] == 200
        metrics = own.metrics()
    # The prompt's step gives one token, and each later step gives the draft and one more.
    assert [metrics[f"spec_decode_num_{name}_tokens_total"] for name in ("draft", "accepted")] == [4, 4]


def test_mixed_traffic_loses_no_request_and_leaks_no_page(server):
    assert len(Traffic(server, server.llm).run(range(200))) == 4
    assert server.llm.reset_prefix_cache()  # Not while the engine has any request open.


def refuses_connections(endpoint):
    with closing(endpoint.connect()) as connection, suppress(ConnectionResetError):
        try:
            connection.connect()
        except ConnectionRefusedError:
            return True
    return False


def test_the_command_serves_and_lets_open_requests_finish_after_sigterm(folder, tmp_path):
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (SMALL | {"max_num_seqs": 1}).items()]
    flags += ["--model", tmp_path, "--load-format=dummy", "--tokenizer", folder, "--served-model-name=mine"]
    key = {"Authorization": "Bearer sesame"}
    with command(*flags, **{KEY_VARIABLE: "sesame"}) as (process, endpoint):
        wait_until(lambda: endpoint.call("/health")[0] == 200)
        assert_error(endpoint.call(COMPLETIONS, SHORT), 401)
        assert_error(endpoint.call(COMPLETIONS, {"prompt": ["a secret", 1]}, key), 400, "prompt")

        # The body's end comes after the signal, so the request is surely open then.
        body = json.dumps(LONG | {"prompt": "a secret", "model": "mine", "max_tokens": 50}).encode()
        unfinished = endpoint.send(COMPLETIONS, body[:-1], key | {"Content-Length": len(body)})
        wait_until(lambda: "\ninfiniops_open_requests 1.0" in endpoint.call("/metrics", headers=key)[1])
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: refuses_connections(endpoint))
        unfinished.send(body[-1:])
        status, answer = reply(unfinished)
        assert status == 200, answer
        assert answer["usage"]["completion_tokens"] == 50
        assert process.wait(PATIENCE) == 0
        log = process.stderr.read()
    assert "Serving mine at" in log
    assert [word for word in ("secret", "sesame", "Traceback") if word in log] == []
