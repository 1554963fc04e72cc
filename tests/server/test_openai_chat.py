"""`/v1/chat/completions` through the `openai` client."""

import json
from functools import partial
from typing import Literal

import numpy as np
import pytest

from support.checkpoints import BEGIN, reference_logprobs
from support.servers import CHAT, HELLO, NAME, assert_error, teach

openai, pydantic = pytest.importorskip("openai"), pytest.importorskip("pydantic")

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "time")]
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Bergen"]


class Trip(pydantic.BaseModel):
    to: Place
    by_train: bool


def teach_answer(reciting, text, messages=HELLO, **variables):
    teach(reciting.llm, len(reciting.llm.tokenizer.apply_chat_template(messages, **variables)), text)


def answers(endpoint, **fields):
    """The first choice of a whole answer, and that of a stream as the client puts it together."""
    fields = {"model": NAME, "messages": HELLO, **fields}
    with endpoint.openai.chat.completions.stream(**fields) as stream:
        streamed = stream.until_done().current_completion_snapshot
    return endpoint.openai.chat.completions.create(**fields).choices[0], streamed.choices[0]


def calls_of(choice):
    return [(it.function.name, json.loads(it.function.arguments)) for it in choice.message.tool_calls or []]


def test_a_chat_runs_its_template_and_has_the_plain_models_logprobs(server, folder):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    encode = partial(server.llm.tokenizer.encode, add_special_tokens=False)
    prompt = [BEGIN, *encode("system: Be brief.\nuser: Hi\nbot:")]
    (result,) = server.llm.generate([prompt], max_new_tokens=6)
    expected = np.sort(reference_logprobs(folder, prompt + result.token_ids))[len(prompt) - 1 : -1, :-4:-1]

    variables = {"chat_template_kwargs": {"speaker": "bot"}}
    fields = {"max_completion_tokens": 6, "logprobs": True, "top_logprobs": 3, "extra_body": variables}
    for choice in answers(server, messages=messages, **fields):
        message, entries = choice.message, choice.logprobs.content
        assert (message.role, message.content, choice.finish_reason) == ("assistant", result.text, "length")
        assert (
            bytes(byte for entry in entries for byte in entry.bytes)
            .decode(errors="replace")
            .startswith(result.text)
        )
        np.testing.assert_allclose([entry.logprob for entry in entries], expected[:, 0], atol=2e-4)
        np.testing.assert_allclose(
            [[it.logprob for it in e.top_logprobs] for e in entries], expected, atol=2e-4
        )


def test_a_streamed_chat_gives_each_choice_a_role_and_ends_with_usage(reciting):
    teach_answer(reciting, "Hei på deg")
    *chunks, last = reciting.openai.chat.completions.create(
        model=NAME, messages=HELLO, n=2, stream=True, stream_options={"include_usage": True}
    )
    for index in range(2):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(part.delta.content or "" for part in own) == "Hei på deg"
        assert [part.delta.role for part in own] == ["assistant"] + [None] * (len(own) - 1)
        assert own[-1].finish_reason == "stop"
    assert (last.object, last.choices) == ("chat.completion.chunk", [])
    assert last.usage.to_dict() == {"prompt_tokens": 22, "completion_tokens": 24, "total_tokens": 46}


def test_the_final_message_can_be_continued(reciting):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    body = {"messages": messages, "continue_final_message": True, "max_tokens": 1}
    assert reciting.call(CHAT, body)[1]["usage"]["prompt_tokens"] == len("user: Hello\nassistant: Well")


@pytest.mark.parametrize(
    ("said", "fields", "content", "calls", "reason"),
    [
        (WEATHER, {}, None, 1, "tool_calls"),
        (f"I will look.\n{WEATHER}\n{TIME}\n", {}, "I will look.", 2, "tool_calls"),
        (f"{WEATHER}\n{TIME}", {"parallel_tool_calls": False}, None, 1, "tool_calls"),
        ("It is cold.", {}, "It is cold.", 0, "stop"),
        (WEATHER, {"max_tokens": 20}, WEATHER[:20], 0, "length"),
    ],
)
def test_tool_calls_are_parsed_whole_or_streamed(reciting, said, fields, content, calls, reason):
    teach_answer(reciting, said, tools=TOOLS)
    for choice in answers(reciting, tools=TOOLS, **fields):
        assert (choice.message.content, choice.finish_reason) == (content, reason)
        assert calls_of(choice) == [("weather", {"city": "Tromsø"}), ("time", {})][:calls]
        assert len({call.id for call in choice.message.tool_calls or []}) == calls


def test_with_no_tool_to_call_the_tags_are_text(reciting):
    teach_answer(reciting, TIME)
    for choice in answers(reciting, tools=TOOLS, tool_choice="none"):
        assert (choice.message.content, calls_of(choice)) == (TIME, [])


def test_a_call_goes_back_to_the_template_with_its_arguments_as_an_object(reciting):
    teach_answer(reciting, WEATHER, tools=TOOLS)
    for choice in answers(reciting, tools=TOOLS):
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "-3"}
        answer = reciting.openai.chat.completions.create(
            model=NAME, messages=[*HELLO, choice.message, result], max_tokens=1
        )
        call = '{"name": "weather", "arguments": {"city": "Tromsø"}}'
        prompt = f"user: Hello\nassistant: {call}\ntool: -3\nassistant:"
        assert answer.usage.prompt_tokens == len(prompt.encode())


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Trip"}}])
def test_a_forced_call_has_arguments_that_fit_its_schema(reciting, choice):
    tools = [{"type": "function", "function": {"name": "Walk"}}, openai.pydantic_function_tool(Trip)]
    tools = tools[::-1] if choice == "required" else tools
    teach_answer(reciting, "", tools=tools)  # It would rather say nothing, and else takes the lowest id.
    for answer in answers(reciting, tools=tools, tool_choice=choice):
        ((name, arguments),) = calls_of(answer)
        assert (name, answer.message.content, answer.finish_reason) == ("Trip", None, "tool_calls")
        assert Trip.model_validate(arguments).to.city == "Bergen"


@pytest.mark.parametrize(
    "root", [{}, {"$id": "urn:example:trip"}, {"$schema": "http://json-schema.org/draft-07/schema#"}]
)
def test_a_forced_calls_schema_may_refer_to_its_own_parts(reciting, root):
    only = {"const": {"to": {"$ref": "#/kept"}}}
    parameters = {"$ref": "#/definitions/only", "definitions": {"only": only}, **root}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    for answer in answers(reciting, tools=tools, tool_choice="required"):
        assert calls_of(answer) == [("f", only["const"])]


def test_a_forced_calls_schema_may_be_recursive(reciting):
    link = {"properties": {"next": {"anyOf": [{"type": "null"}, {"$ref": "#"}]}}, "required": ["next"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", **link}}}]
    teach_answer(reciting, '{"name": "f", "arguments": {"next": {"next": null}}}', tools=tools)
    for answer in answers(reciting, tools=tools, tool_choice="required"):
        assert calls_of(answer) == [("f", {"next": {"next": None}})]


def test_response_format_gives_json_of_the_schema(reciting):
    teach_answer(reciting, "Not JSON")
    answer = reciting.openai.chat.completions.parse(model=NAME, messages=HELLO, response_format=Trip)
    assert answer.choices[0].message.parsed == Trip(to=Place(city="Bergen"), by_train=False)
    teach_answer(reciting, 'x"a": 1} and so on')
    for choice in answers(reciting, response_format={"type": "json_object"}):
        assert json.loads(choice.message.content) == {"a": 1}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        (
            {"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]},
            "tools[0].function.strict",
        ),
        (
            {"tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}]},
            "tools[0].function.parameters",
        ),
        ({"tools": TOOLS * 65}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"tools": TOOLS, "response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_tools_that_cannot_be_honoured_are_refused(reciting, fields, param):
    assert_error(reciting.call(CHAT, {"messages": HELLO, **fields}), 400, param, param)


def test_tools_are_refused_if_the_template_would_drop_them(server):
    with pytest.raises(openai.BadRequestError, match="<tool_call>") as raised:
        server.openai.chat.completions.create(model=NAME, messages=HELLO, tools=TOOLS)
    assert (raised.value.param, raised.value.type) == ("tools", "invalid_request_error")
