"""Where the chat template and its special tokens come from, and what a template may use."""

import enum
from dataclasses import dataclass

import numpy as np
import pytest

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.text.tokenizer import Tokenizer
from support.checkpoints import BEGIN, END, edit_json, save_as_on_windows
from support.made_tokenizers import chat_ids

CHAT = [{"role": "user", "content": "Hi", "tool_calls": None}]


def tokenizer_of(folder):
    return Tokenizer(folder / "tokenizer.json", ModelFiles(folder))


def render(folder, **variables):
    tokenizer = tokenizer_of(folder)
    return tokenizer.decode(chat_ids(tokenizer, CHAT, **variables))


def test_a_chat_begins_with_one_begin_token(checkpoint):
    tokenizer = tokenizer_of(checkpoint)
    tokens = chat_ids(tokenizer, CHAT)
    assert tokens == tokenizer.encode("user: Hi\nassistant:")
    assert (tokens[0], tokens.count(BEGIN)) == (BEGIN, 1)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        ("{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}", "21"),
        ("{{ tools is none }} {{ documents is none }} {{ 'tool_calls' in messages[0] }}", "True True False"),
        ("{{ {'b': '<é', 'a': 1} | tojson }}", '{"b": "<é", "a": 1}'),
        ("{{ {'b': 'é', 'a': 1} | tojson(true, separators=',:', sort_keys=true) }}", r'{"a":1,"b":"\u00e9"}'),
        ("{% for i in range(5) %}{% if i > 1 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{{ strftime_now('%Y') | length }}", "4"),
        ("{{ dict(a=1) }} {{ dict.fromkeys('a') }} {{ namespace(self=2).self }}", "{'a': 1} {'a': None} 2"),
        (
            "{{ 1 ~ [2] ~ nothing }} {{ '%3d' % 4 }} {{ '{:>{}}'.format('a', 2) }} {{ 2 ** 3 * 'b' }}",
            "1[2]   4  a bbbbbbbb",
        ),
        ("{% for a, b in [(1, 2), (3, 4)] if a > 1 %}{{ b }}{{ loop.length }}{% endfor %}", "41"),
        (
            "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}"
            "{% set x | trim %} {{ f(2) }}{% endset %}{{ x }}",
            "210",
        ),
        ("{% filter upper %}{{ 'abc' | reject('eq', 'b') | join('-') }}{% endfilter %}", "A-C"),
    ],
)
def test_a_template_file_wins_also_when_saved_on_windows(checkpoint, template, expected):
    (checkpoint / "chat_template.jinja").write_text(template, "utf-8")
    assert render(checkpoint) == expected
    save_as_on_windows(checkpoint)
    assert render(checkpoint) == expected


def test_tools_pick_the_template_for_tools(checkpoint):
    named = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    edit_json(checkpoint / "tokenizer_config.json", chat_template=named)
    assert (render(checkpoint, tools=[]), render(checkpoint)) == ("a", "b")
    (checkpoint / "additional_chat_templates").mkdir()
    (checkpoint / "additional_chat_templates/tool_use.jinja").write_text("c")
    (checkpoint / "chat_template.jinja").write_text("d")
    assert (render(checkpoint, tools=[]), render(checkpoint)) == ("c", "d")


def test_the_map_of_special_tokens_counts_for_old_tokenizers_only(checkpoint):
    edit_json(checkpoint / "special_tokens_map.json", bos_token={"content": "</s>"})
    assert chat_ids(tokenizer_of(checkpoint), CHAT)[0] == END
    edit_json(checkpoint / "tokenizer_config.json", added_tokens_decoder={})
    assert chat_ids(tokenizer_of(checkpoint), CHAT)[0] == BEGIN


def test_tokens_that_only_the_config_lists_are_added(checkpoint):
    listed = {
        "259": {"content": "<b>", "special": True},
        "258": {"content": "<a>"},
        "257": {"content": "<s>"},
    }
    edit_json(checkpoint / "tokenizer_config.json", added_tokens_decoder=listed)
    assert tokenizer_of(checkpoint).encode("<a><b>") == [BEGIN, 258, 259]
    assert tokenizer_of(checkpoint).decode([BEGIN, 258, 259]) == "<a>"


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('No system role') }}", "refused it: No system role"),
        ("{{ 1 // 0 }}", "refused it: .*by zero"),
        ("{% if %}", "refused it: Expected an expression"),
    ],
)
def test_a_template_that_fails_does_so_only_in_a_chat(checkpoint, template, text):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template)
    tokenizer = tokenizer_of(checkpoint)
    with pytest.raises(ValueError, match=text):
        chat_ids(tokenizer, CHAT)


def test_a_template_that_is_not_text_is_named(checkpoint):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=["a"])
    with pytest.raises(ValueError, match=r"tokenizer_config.json .*`chat_template` must be a string"):
        tokenizer_of(checkpoint)
    (checkpoint / "chat_template.jinja").write_text("a", "utf-16")
    with pytest.raises(ValueError, match=r"chat_template.jinja must be UTF-8"):
        tokenizer_of(checkpoint)


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.append(1) }}",
        "{{ dict.update(messages[0], role='system') }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ dict['a'].__origin__() }}",
        "{{ namespace(__html__=1) }}",
        "{{ namespace({'_a': 1}) }}",
        "{% set ns = namespace() %}{% set ns.__html__ = 1 %}",
        "{% include 'config.json' %}",
    ],
)
def test_the_sandbox_refuses(checkpoint, template):
    (checkpoint / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match="the chat template refused it"):
        render(checkpoint)


@pytest.mark.parametrize("holder", ["messages[0].data", "tools[0].data", "data"])
def test_a_template_cannot_call_the_methods_of_what_it_is_given(checkpoint, tmp_path, holder):
    (checkpoint / "chat_template.jinja").write_text("{{ " + holder + ".tofile(path) }}")
    given, path = {"role": "user", "data": np.ones(1)}, tmp_path / "written"
    with pytest.raises(ValueError, match="no attribute 'tofile'"):
        chat_ids(tokenizer_of(checkpoint), [given], tools=[given], data=given["data"], path=str(path))
    assert not path.exists()


def test_a_template_gets_plain_data(checkpoint):
    @dataclass
    class Point:
        x: int

    class PydanticLike:
        def model_dump(self):
            return {"y": (np.float32(0.5), np.False_)}

    role, level = enum.Enum("Role", {"A": "a"}, type=str).A, enum.IntEnum("Level", ["LOW"]).LOW
    (checkpoint / "chat_template.jinja").write_text("{{ data }}")
    text = render(checkpoint, data=[Point(1), PydanticLike(), role, level, np.ones(1)])
    assert text == "[{'x': 1}, {'y': (0.5, False)}, 'a', 1, '<ndarray>']"
