"""What a chat template is given for a message: parts, tool calls, reasoning and a message to continue."""

import copy
from dataclasses import dataclass

import pytest

from support.made_tokenizers import backend, chat_ids, load, user

PARTS = [{"type": "text", "text": "red"}, {"type": "text", "text": "fox"}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
LOOP = "{% for p in m.content %}({{ p.text }}){% endfor %}"


@pytest.fixture
def render(tmp_path):
    def render(body, *messages, **variables):
        template = "{% for m in messages %}" + body + ";{% endfor %}"
        tokenizer, before = load(tmp_path, backend("byte level"), template), copy.deepcopy(messages)
        text = tokenizer.decode(chat_ids(tokenizer, messages, **variables))
        assert messages == before
        return text

    return render


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{{ m.content }}", "red\nfox;"),
        ("{{ '>' + m.content }}", ">red\nfox;"),
        ("{{ m.content | trim }}", "red\nfox;"),
        ("{% if m.content is string %}{{ m.content }}{% endif %}", "red\nfox;"),
        ("{{ m.content if m.content is string else m.content | tojson }}", "red\nfox;"),
        ("{{ m.content | tojson }}", '"red\\nfox";'),
        (LOOP, "(red)(fox);"),
        ("{% if m.content is string %}{{ m.content }}{% else %}" + LOOP + "{% endif %}", "(red)(fox);"),
        ("{{ m.content | map(attribute='text') | join('+') }}", "red+fox;"),
        ("{{ m.content[0].text }}", "red\nfox;"),
    ],
)
def test_text_parts_come_in_the_form_that_the_template_reads(render, body, text):
    assert render(body, user(PARTS)) == text


@pytest.mark.parametrize("as_text", ["m.content", "'' + m.content"])
def test_a_template_may_read_parts_for_some_roles_only(render, as_text):
    body = "{% if m.role == 'user' %}" + LOOP + "{% else %}{{ " + as_text + " }}{% endif %}"
    assert render(body, {"role": "system", "content": PARTS}, user(PARTS)) == "red\nfox;(red)(fox);"


def test_other_forms_of_content(render):
    assert render("{{ m.content }}", user([]), user(["a", PARTS[0]]), user(PARTS[1])) == ";a\nred;fox;"
    results = [{"role": "tool", "content": content} for content in ([{"a": 1}], {"a": 1}, [], PARTS[:1])]
    assert render("{{ m.content | tojson }}", *results) == '[{"a": 1}];{"a": 1};[];"red";'


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ([PARTS[0], {"type": "image_url", "image_url": {}}], "a part of type 'image_url'"),
        ([{"type": "input_audio", "text": "a"}], "a part of type 'input_audio'"),
        ({"type": "image"}, "a part of type 'image'"),
        ([{"type": "text", "text": None}], "a part .*'text': None"),
        ([7], "a part .*7"),
        (b"Hi", "content of type bytes"),
    ],
)
def test_content_that_is_not_text_is_refused_by_name(render, content, error):
    with pytest.raises(ValueError, match=f"message 1 has {error}"):
        render(LOOP, user("Hi"), user(content))


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{{ m.content is none }}", "True;"),
        (
            "{{ m | tojson }}",
            '{"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f"}}]};',
        ),
        ("{{ '>' + m.content }}", ">;"),
        ("{{ 'a' in m.content }}", "False;"),
        ("{{ m.content }}", ";"),
        ("{{ m.content | trim }}", ";"),
    ],
)
def test_no_content_beside_tool_calls(render, body, text):
    assert render(body, CALL) == text


def test_absent_content_beside_tool_calls(render):
    call = {"role": "assistant", "tool_calls": CALL["tool_calls"]}
    assert render("{{ m.content is defined }}", call) == "False;"
    assert render("{{ '>' + m.content }}", user(PARTS), call) == ">red\nfox;>;"


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_has_each_name_that_templates_read(render, name):
    assert render("{{ m.reasoning_content }} {{ m.thinking }}", user("a") | {name: "hm"}) == "hm hm;"


@dataclass
class Message:
    role: str
    content: str


def test_a_message_may_be_an_object(render):
    assert render("{{ m.role }} {{ m['content'] }}", Message("user", "Hi")) == "user Hi;"


@pytest.mark.parametrize(
    ("body", "content", "text"),
    [
        ("{{ m.content }}", "red ", "a;red "),
        ("{{ m.content | trim }}", "red ", "a;red"),
        ("{{ m.content }}", "a", "a;a"),
        ("> {{ m.content | trim }}", "", "> a;>"),
        ("{{ m.content }}", PARTS, "a;red\nfox"),
        ("{{ m.content if m.content is string else m.content | join('+', 'text') }}", PARTS, "a;red+fox"),
        ("{{ add_generation_prompt }}{{ m.content }}", "b", "Falsea;Falseb"),
    ],
)
def test_the_final_message_can_be_continued(render, body, content, text):
    final = {"role": "assistant", "content": content}
    assert render(body, user("a"), final, continue_final_message=True) == text


def test_another_field_can_be_continued(render):
    final = {"role": "assistant", "reasoning": "hm", "content": ""}
    assert render("{{ m.thinking }}!", final, continue_final_message="reasoning_content") == "hm"


@pytest.mark.parametrize(
    ("body", "final", "variables", "error"),
    [
        ("{{ m.content }}", user("a"), {"add_generation_prompt": True}, "cannot both be set"),
        ("{{ m.content }}", CALL, {}, "the final message has no text under 'content'"),
        ("{{ m.role }}", user("a"), {}, "leaves out the end of the final message"),
    ],
)
def test_a_message_that_cannot_be_continued(render, body, final, variables, error):
    with pytest.raises(ValueError, match=error):
        render(body, final, continue_final_message=True, **variables)


@pytest.mark.parametrize("tools", [[len], {"name": "f"}, "f"])
def test_tools_must_be_json_schemas(render, tools):
    with pytest.raises(ValueError, match="`tools` must be a list of JSON schemas, got"):
        render("", user("a"), tools=tools)
