"""A checkpoint's chat template, with what transformers gives to the authors of templates."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from infiniops_jax.llama.files import ModelFiles
from infiniops_jax.llama.settings import Settings

Conversation = Sequence[Mapping[str, Any]]

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class ChatTemplate:
    """It is compiled on first use, so that a broken one does not keep a model from loading."""

    def __init__(self, files: ModelFiles) -> None:
        self.sources = {name: text for name, path in _FILES.items() if (text := files.text(path)) is not None}
        with files.settings("tokenizer_config.json") as settings:
            self.sources = self.sources or _named_sources(settings)
            self._special_tokens = _special_tokens(settings)
        if "added_tokens_decoder" not in settings:  # Only a tokenizer from before that key needs the map.
            with files.settings("special_tokens_map.json") as token_map:
                self._special_tokens |= _special_tokens(token_map)

    def render(self, messages: Conversation, variables: Mapping[str, Any]) -> str:
        name = "tool_use" if variables.get("tools") is not None and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise ValueError("the model has no chat template")
        defaults = {**self._special_tokens, "tools": None, "documents": None, "add_generation_prompt": True}
        # Chat APIs send fields such as `tool_calls` as null, and templates test for their presence.
        messages = [{key: value for key, value in m.items() if value is not None} for m in messages]
        try:
            return _compile(self.sources[name]).render({**defaults, **variables, "messages": messages})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise ValueError(f"the chat template refused it: {error}") from None


def _named_sources(settings: Settings) -> dict[str, str]:
    given = settings.value("chat_template", [])
    entries = given if isinstance(given, list) else [{"name": "default", "template": given}]
    for entry in entries:
        match entry:
            case {"name": str(), "template": str()}:
                continue
        settings.refuse("chat_template", "a string, or a list of objects with a name and a template")
    return {entry["name"]: entry["template"] for entry in entries}


def _special_tokens(settings: Settings) -> dict[str, str]:
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    texts = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for trainers. Here it only opens a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, *unnamed: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    options |= zip(("ensure_ascii", "indent", "separators", "sort_keys"), unnamed, strict=False)
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    # A template comes with the checkpoint, so it is not trusted.
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox.from_string(source)
