import json

import pytest

pytest.importorskip("fastapi")

from infiniops_jax.server.tool_calls import ToolCallParser


def call(name="f", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def parsed(pieces):
    parser = ToolCallParser()
    parts = [*map(parser.add, pieces), parser.finish()]
    calls = [(each.name, json.loads(each.arguments)) for _, found in parts for each in found]
    return "".join(content for content, _ in parts), calls


NOT_CALLS = [
    "a < b, and <tool> is no call. \n",
    "It ends in <tool_ca",
    "<tool_call>\nnot JSON\n</tool_call> and more",
    '<tool_call>{"arguments": {}}</tool_call>',
    '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
    '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>',
    '<tool_call>{"name": "f", "arguments": {"x": 1e999}}</tool_call>',
    'Cut short: <tool_call>\n{"name": "f", "argu',
    f"<think>Perhaps {call()}</think>",
]
UNQUOTED = '<tool_call>\n{"name": "f}\n</tool_call>'
CASES = [
    *((text, text, []) for text in NOT_CALLS),
    (call(city="Tromsø"), "", [("f", {"city": "Tromsø"})]),
    (f"I will look.\n\n{call(x=1)}\n{call('g')}\n", "I will look.", [("f", {"x": 1}), ("g", {})]),
    (f"{call()} Done. ", " Done. ", [("f", {})]),
    (call(x='\\"</tool_call>\\'), "", [("f", {"x": '\\"</tool_call>\\'})]),
    (call(x="<think>"), "", [("f", {"x": "<think>"})]),
    ('<tool_call>{"name": "f"}</tool_call>', "", [("f", {})]),
    (call(x=1).removesuffix("</tool_call>"), "", [("f", {"x": 1})]),
    (f"<think>{call()}</think>\n\n{call('g')}", f"<think>{call()}</think>", [("g", {})]),
    (f"{UNQUOTED}\n{call('g')}", UNQUOTED, [("g", {})]),
]


@pytest.mark.parametrize(("text", "content", "calls"), CASES)
def test_content_and_calls_do_not_depend_on_where_the_text_is_cut(text, content, calls):
    for pieces in (list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))):
        assert parsed(pieces) == (content, calls), pieces


def test_content_is_not_held_back_and_a_call_comes_with_its_closing_tag():
    parser = ToolCallParser()
    assert parser.add("Let me <") == ("Let me", [])
    assert parser.add("3 you.") == (" <3 you.", [])
    assert parser.add(call()[:-1]) == ("", [])
    assert parser.add(">") == ("", [("f", "{}")])
