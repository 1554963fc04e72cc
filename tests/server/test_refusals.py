"""Bad requests, the limits, and who may use the server."""

import json
import sys
from contextlib import closing

import jax
import pytest

from infiniops_jax.server import limits
from infiniops_jax.server.access import KEY_VARIABLE, Access
from support.command_line import assert_one_error_line
from support.servers import CHAT, COMPLETIONS, HELLO, assert_error, held_after, reply, serving

SHORT = {"prompt": "a", "max_tokens": 1}


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


BAD_ANYWHERE = [
    ({"best_of": 3}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"skip_special_tokens": False}, "skip_special_tokens"),
    ({"typical_p": 0.5}, "typical_p"),
    ({"stream_options": {"continuous_usage_stats": True}}, "stream_options.continuous_usage_stats"),
    ({"structured_outputs": {"grammar": "x"}}, "structured_outputs.grammar"),
    ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    ({"structured_outputs": {"regex": "a" * 65537}}, "structured_outputs.regex"),
    ({"structured_outputs": {"regex": "a", "json": {}}}, "structured_outputs.regex"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    (schema_format({"type": "colour"}), "response_format"),
    (schema_format({"description": "x" * 65536}), "response_format"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": 10**400}, "temperature"),
    ({"top_p": 0}, "top_p"),
    ({"max_tokens": True}, "max_tokens"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ({"stream": "yes"}, "stream"),
    ({"n": 0}, "n"),
    ({"n": 129}, "n"),
    ({"stop": ["a"] * 33}, "stop"),
    ({"stop": "a" * 257}, "stop"),
    ({"stop": ["a", ""]}, "stop"),
    ({"stop": [1]}, "stop"),
    ({"stop_token_ids": [258]}, "stop_token_ids"),
    ({"stop_token_ids": [1] * 129}, "stop_token_ids"),
    ({"logit_bias": {f"{token:0{width}}": 1 for token in range(205) for width in range(3, 8)}}, "logit_bias"),
    ({"structured_outputs": {"regex": "\ud800"}}, "structured_outputs.regex"),
    ({"structured_outputs": {"json": "{"}}, "structured_outputs.json"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 101}}, "logit_bias"),
    ({"logit_bias": {"258": 1}}, "logit_bias"),
]
BAD_PROMPTS = [
    None,
    5,
    [],
    [[]],
    [1.5],
    [True],
    [1, "a"],
    ["a", 1],
    [258],
    [-1],
    [2**70],
    "\ud800",
    ["a"] * 257,
]
BAD_COMPLETIONS = [
    *(({"prompt": prompt}, "prompt") for prompt in BAD_PROMPTS),
    ({"prompt": HELLO}, "prompt"),
    ({"suffix": "end"}, "suffix"),
    ({"logprobs": 21}, "logprobs"),
    ({"prompt": ["a"] * 64, "n": 128}, "n"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": "Hello"}, "messages"),
    ({"messages": ["Hello"]}, "messages[0]"),
    ({"messages": [{"role": "human", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": "a", "audio": {}}]}, "messages[0].audio"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
    (
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]},
        "messages[0].tool_calls[0].function.arguments",
    ),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"reasoning_effort": "low"}, "reasoning_effort"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"functions": [{"name": "f"}]}, "functions"),
]


@pytest.mark.parametrize(
    ("path", "valid", "cases"),
    [(COMPLETIONS, SHORT, BAD_COMPLETIONS), (CHAT, {"messages": HELLO, "max_tokens": 1}, BAD_CHATS)],
    ids=["completions", "chat"],
)
def test_a_bad_field_is_a_400_that_names_it(server, path, valid, cases):
    for fields, param in BAD_ANYWHERE + cases:
        assert_error(server.call(path, valid | {"stream": True} | fields), 400, param, f"`{param}`")
    assert server.call(path, valid)[0] == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": HELLO * 34_000},
        {"messages": [{"role": "user", "content": [""] * 10**5}]},
        {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"enum": [0] * 10**5}}}]},
        {"chat_template_kwargs": {"documents": [[]] * 10**5}},
    ],
)
def test_too_much_data_never_reaches_the_template(reciting, fields):
    answer = reciting.call(CHAT, {"messages": HELLO, "max_tokens": 1} | fields)
    assert_error(answer, 400, *fields, "more than 100,000")


def test_fields_that_change_nothing_and_values_at_the_limits_are_taken(server):
    harmless = {"user": "me", "best_of": 1, "suffix": None, "logit_bias": {}, "typical_p": None, "stop": ""}
    harmless |= {"prompt_cache_options": {}, "stop_token_ids": [1] * 128}
    for fields in (harmless, {"n": 128}, {"prompt": ["a"] * 256}, {"stop": ["a" * 256] * 32}):
        assert server.call(COMPLETIONS, SHORT | fields)[0] == 200


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"top_p": NaN}', b'{"top_p": 1e999}', b"[" * 10**5]
)
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    assert_error(server.call(COMPLETIONS, body), 400, None, "The body")


def test_no_depth_of_nesting_fails_the_server(reciting):
    for depth in (*range(200, 1000, 100), *range(960, 1000, 4), 1400):
        nested = '{"items":' * depth + "{}" + "}" * depth
        tool = {"type": "function", "function": {"name": "f", "parameters": "HERE"}}
        for fields in (schema_format("HERE"), {"tools": [tool], "tool_choice": "required"}):
            body = json.dumps({"messages": HELLO, **fields}).replace('"HERE"', nested)
            assert reciting.call(CHAT, body.encode())[0] == 400


def test_a_prompt_past_the_context_is_refused_and_its_batch_stops(server):
    with held_after(server.llm, 0):
        answer = server.call(COMPLETIONS, {"prompt": ["a", "b" * 600]})
        assert_error(answer, 400, "prompt", "`prompt[1]`: its 601 tokens")
        assert answer[1]["error"]["code"] == "context_length_exceeded"
        server.wait_until_idle()


def test_other_models_paths_and_methods_get_openais_errors(server):
    assert_error(server.call(COMPLETIONS, SHORT | {"model": "gpt"}), 404, "model", "'org/tiny'")
    assert_error(server.call("/v1/models/gpt"), 404, "model")
    assert_error(server.call("/v1/embeddings", {}), 404, None, "/v1/embeddings")
    assert_error(server.call("/docs"), 404)
    assert_error(server.call(COMPLETIONS), 405)


def test_a_body_that_a_web_page_could_send_is_refused(server):
    assert_error(
        server.call(COMPLETIONS, SHORT, {"Content-Type": "text/plain"}), 415, None, "application/json"
    )


def test_a_large_body_is_refused_before_it_has_all_come(server):
    assert_error(server.call(COMPLETIONS, b"{", {"Content-Length": 8 * 2**20 + 1}), 413)
    unending = (b"100000\r\n" + b" " * 2**20 + b"\r\n") * 9
    assert_error(server.call(COMPLETIONS, unending, {"Transfer-Encoding": "chunked"}), 413)
    assert server.call(COMPLETIONS, json.dumps(SHORT).encode().ljust(8 * 2**20))[0] == 200


def test_a_body_that_stalls_is_a_408(server, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.05)
    assert_error(server.call(COMPLETIONS, b"{", {"Content-Length": 10}), 408)


def test_a_full_queue_is_a_429_until_there_is_room(server):
    with serving(server.llm, max_open_requests=3) as small:
        with held_after(server.llm, 0):
            first = small.send(COMPLETIONS, SHORT | {"n": 2})
            small.wait_for(open_requests=2)
            assert_error(small.call(COMPLETIONS, SHORT | {"prompt": ["a", "b"]}), 429)
            second = small.send(COMPLETIONS, SHORT)
            small.wait_for(waiting_requests=3)
            with closing(small.send(COMPLETIONS, SHORT)) as third:
                response = third.getresponse()
                assert (response.status, response.getheader("Retry-After")) == (429, "1")
        assert [reply(first)[0], reply(second)[0]] == [200, 200]
        small.wait_until_idle()
        assert small.call(COMPLETIONS, SHORT | {"n": 3})[0] == 200


def test_on_loopback_the_host_header_must_name_it(server):
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:8000"):
        assert server.call("/v1/models", headers={"Host": host})[0] == 200
    for host in ("", "site.example", "localhost.example", "127.0.0.1.example:80", "localhost:1@site.example"):
        for path, body in (("/health", None), ("/metrics", None), (COMPLETIONS, SHORT)):
            assert_error(server.call(path, body, {"Host": host}), 403, None, "Host")


def test_the_key_guards_every_route_but_health(server):
    routes = [("/v1/models", None), ("/v1/models/org/tiny", None), ("/metrics", None), (COMPLETIONS, SHORT)]
    routes.append((CHAT, {"messages": HELLO, "max_tokens": 1}))
    with serving(server.llm, api_key="sesame") as locked:
        assert locked.call("/health")[0] == 200
        for path, body in routes:
            assert locked.call(path, body, {"Authorization": "Bearer sesame"})[0] == 200
        for path, body in [*routes, ("/health/", None), ("/other", None)]:
            assert_error(locked.call(path, body), 401)
            for wrong in ("Bearer ", "Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame", "Bearer é"):
                assert_error(locked.call(path, body, {"Authorization": wrong}), 401)


@pytest.fixture
def refused(cli, monkeypatch):
    """Runs the command, which must stop with this text. It can never listen."""
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("It tried to listen."))
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    return lambda text, *flags: assert_one_error_line(*cli("serve", *flags), text)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "machine.example"])
def test_another_address_needs_a_key_or_the_flag(refused, host):
    refused("needs an API key", "--host", host)
    for access in (Access(host, "sesame"), Access(host, allows_no_key=True)):
        assert access.accepts_host("machine.example")
        assert access.accepts_authorization("") == access.allows_no_key


def test_an_empty_key_is_not_taken_for_none(refused, monkeypatch):
    refused("The API key must be", "--api-key", "")
    monkeypatch.setenv(KEY_VARIABLE, "")
    refused("The API key must be")


def test_several_processes_are_refused(refused, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    refused("one process, and JAX has 2")


def test_a_missing_extra_is_named(refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    refused("needs uvicorn. Install infiniops-jax with the extra `serve`")


def test_a_port_that_is_taken_is_refused_before_the_model_loads(cli, server):
    port = server.url.rpartition(":")[2]
    assert_one_error_line(
        *cli("serve", "--model", "absent/", "--port", port), f"Cannot listen on port {port}"
    )


def test_a_model_needs_a_tokenizer(cli, checkpoint):
    (checkpoint / "tokenizer.json").unlink()
    code, _, err = cli("serve", "--model", checkpoint, "--port", 0)
    assert (code, "--tokenizer" in err.splitlines()[-1]) == (1, True)
