"""Where the chat template and its special tokens come from, and what a template may use."""

import pytest

from infiniops_jax.llama.files import ModelFiles
from infiniops_jax.llama.tokenizer import Tokenizer
from support.checkpoints import BEGIN, END, edit_json, save_as_on_windows

CHAT = [{"role": "user", "content": "Hi", "tool_calls": None}]


def tokenizer_of(folder):
    return Tokenizer(folder / "tokenizer.json", ModelFiles(folder))


def render(folder, **variables):
    tokenizer = tokenizer_of(folder)
    return tokenizer.decode(tokenizer.encode_chat(CHAT, variables))


def test_a_chat_begins_with_one_begin_token(checkpoint):
    tokenizer = tokenizer_of(checkpoint)
    tokens = tokenizer.encode_chat(CHAT, {})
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
    assert tokenizer_of(checkpoint).encode_chat(CHAT, {})[0] == END
    edit_json(checkpoint / "tokenizer_config.json", added_tokens_decoder={})
    assert tokenizer_of(checkpoint).encode_chat(CHAT, {})[0] == BEGIN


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
        tokenizer.encode_chat(CHAT, {})


def test_a_template_that_is_not_text_is_named(checkpoint):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=["a"])
    with pytest.raises(ValueError, match=r"tokenizer_config.json .*`chat_template` must be a string"):
        tokenizer_of(checkpoint)
    (checkpoint / "chat_template.jinja").write_text("a", "utf-16")
    with pytest.raises(ValueError, match=r"chat_template.jinja must be UTF-8"):
        tokenizer_of(checkpoint)
