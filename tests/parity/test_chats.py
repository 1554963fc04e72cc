"""Chats and decoded text against transformers, on tiny tokenizers."""

import enum
import random
from dataclasses import dataclass

import numpy as np
import pytest
import transformers

from support.made_tokenizers import KINDS, answer, backend, load, user

TEMPLATE = """{{ bos_token }}
{% set ns = namespace(turns=0) %}
{% if tools %}<|im_start|>tools {{ tools | tojson(indent=1) }}{{ dict(n=1) }}<|im_end|>{% endif %}
{% for m in messages %}
  {% set ns.turns = ns.turns + 1 %}
<|im_start|>{{ m.role ~ ns.turns }}
  {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{{ m.thinking | length }}{% endif %}
  {% if m.content is string %}{{ m.content.split('</think>')[-1] | FILTER }}
  {%- else %}{% for part in m.content %}({{ part.text | FILTER }}){% endfor %}{% endif %}
  {% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}{{ m.extra }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"""


@dataclass
class ToolCall:
    name: str
    arguments: dict


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


PARTS = [{"type": "text", "text": "red "}, {"type": "text", "text": " fox "}]
RICH = [np.ones(2), np.int8(3), np.False_, enum.Enum("Kind", {"A": "a"}, type=str).A, (1.5, None)]
CHATS = [
    ([user(" red <b> [fox] 猫 ")], {}),
    ([user("a"), assistant("<think>hm</think> ran"), user("<tool_response>1</tool_response>")], {}),
    ([user(PARTS)], {"add_generation_prompt": False}),
    ([user("a"), assistant("", tool_calls=[ToolCall("f", {"a": "<é>"})])], {"tools": [{"name": "f"}]}),
    ([user("a") | {"extra": RICH, "tool_calls": None}], {}),
    ([assistant("a", reasoning="hm"), assistant("b", thinking="long", reasoning_content="c")], {}),
    ([user("a"), assistant("red ")], {"continue_final_message": True}),
    ([user("a"), assistant("")], {"continue_final_message": True}),
    ([user("a"), assistant(PARTS)], {"continue_final_message": True}),
    ([user("a"), assistant("", reasoning="hm ")], {"continue_final_message": "reasoning_content"}),
]


def both(folder, kind, template):
    made = backend(kind)
    ours = load(folder, made, template, eos_token="<|im_end|>")
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )
    return ours, theirs


@pytest.mark.parametrize("applied", ["trim", "string"])
@pytest.mark.parametrize("kind", KINDS)
def test_chats_have_the_same_ids(tmp_path, kind, applied):
    ours, theirs = both(tmp_path, kind, TEMPLATE.replace("FILTER", applied))
    for messages, variables in CHATS:
        opens_a_turn = {"add_generation_prompt": "continue_final_message" not in variables}
        expected = theirs.apply_chat_template(messages, **opens_a_turn | variables)["input_ids"]
        assert ours.apply_chat_template(messages, **variables) == expected, messages
    assert ours.end_tokens == {theirs.eos_token_id}


@pytest.mark.parametrize(
    "template",
    [
        "{{ dict.update(messages[0], role='system') }}",
        "{{ namespace(_a=1) }}",
        "{% set ns = namespace() %}{% set ns.__html__ = 1 %}",
        "{{ messages[0].extra.sum() }}",
    ],
)
def test_both_sandboxes_refuse(tmp_path, template):
    ours, theirs = both(tmp_path, "byte level", template)
    messages = [user("a") | {"extra": np.ones(1)}]
    with pytest.raises(Exception, match=r"no attribute|underscore"):
        theirs.apply_chat_template(messages)
    with pytest.raises(ValueError, match="the chat template refused it"):
        ours.apply_chat_template(messages)


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompts_text_and_its_completion_make_the_whole_text(tmp_path, kind):
    (ours, theirs), draw = both(tmp_path, kind, ""), random.Random(0)
    for _ in range(50):
        ids = theirs.encode("".join(draw.choices([" red", " ", "fox", "\n", "猫", "<s>", "<think>"], k=8)))
        cut = draw.randrange(1, len(ids))
        text = ours.decode(ids[:cut]) + answer(ours, ids[:cut], ids[cut:]).text
        assert text == theirs.decode(ids, skip_special_tokens=True)
