"""Chat templates that use `<tool_call>` tags in other ways than the plain one."""

import numpy as np
import pytest

from infiniops_jax.llama import LLM
from support.checkpoints import END, edit_json, write_checkpoint
from support.servers import CHAT, HELLO, SMALL, TOOL_TEMPLATE, Reciter, assert_error, serving, teach

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("draft", "final")]
AS_JSON = "{{ call.function | tojson }}"
AS_TAGS = (
    "{% for key, value in call.function.arguments.items() %}<parameter={{ key }}>{{ value }}{% endfor %}"
)


def call(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>'


@pytest.fixture
def serving_with(tmp_path):
    def start(old, new):
        assert old in TOOL_TEMPLATE
        folder = write_checkpoint(tmp_path / "model")
        edit_json(folder / "tokenizer_config.json", chat_template=TOOL_TEMPLATE.replace(old, new))
        weights = np.zeros((Reciter.context_length, Reciter.vocab_size), np.float32)
        return serving(LLM.from_model(Reciter(), weights, folder, eos_token_ids=[END], **SMALL))

    return start


def test_tools_are_refused_if_the_tags_would_not_hold_json(serving_with):
    """As with Qwen3-Coder, whose calls would reach the client as text."""
    with serving_with(AS_JSON, AS_TAGS) as server:
        assert_error(server.call(CHAT, {"messages": HELLO, "tools": TOOLS}), 400, "tools", "JSON")


def test_a_draft_is_no_call_if_the_template_opens_the_thought(serving_with):
    """As the templates of Qwen3's thinking models do."""
    thought = f"Perhaps {call('draft')}\n</think>"
    with serving_with("assistant:", "assistant:{{ opening }}") as server:
        for opening, names in (("<think>\n", ["final"]), ("<think>\n\n</think>\n\n", ["draft", "final"])):
            prompt = server.llm.tokenizer.apply_chat_template(HELLO, tools=TOOLS, opening=opening)
            teach(server.llm, len(prompt), f"{thought}\n{call('final')}")
            body = {"messages": HELLO, "tools": TOOLS, "chat_template_kwargs": {"opening": opening}}
            message = server.call(CHAT, body)[1]["choices"][0]["message"]
            assert [each["function"]["name"] for each in message["tool_calls"]] == names
