"""Text to tokens and back, and the chat template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
import tokenizers

from infiniops_jax.llama.files import ModelFiles

Conversation = Sequence[Mapping[str, Any]]


class Tokenizer:
    def __init__(self, path: Path, files: ModelFiles) -> None:
        """`path` is `tokenizer.json`, and `files` gives what goes with it."""
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises no narrower class.
            raise ValueError(f"{path} is not a tokenizer: {error}.") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        with files.settings("tokenizer_config.json") as settings:
            pass
        self._special_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, dict | str)
        }
        template_file = files.find("chat_template.jinja")
        template = template_file.read_text("utf-8-sig") if template_file else settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self.chat_template: str | None = template

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text.encode()  # A lone surrogate is a ValueError here, and an obscure TypeError below.
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    @cached_property
    def _template(self) -> jinja2.Template:
        if self.chat_template is None:
            raise ValueError("the model has no chat template")
        return _SANDBOX.from_string(self.chat_template)

    def encode_chat(self, messages: Conversation, variables: Mapping[str, Any]) -> list[int]:
        context = {**self._special_tokens, "add_generation_prompt": True, **variables, "messages": messages}
        try:
            text = self._template.render(context)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refused it: {error}") from None
        return self.encode(text, add_special_tokens=False)  # The template has placed them.

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


# A template comes with the checkpoint, so it is not trusted. The settings are those that
# transformers gives to the authors of templates.
_SANDBOX = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)
_SANDBOX.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
_SANDBOX.globals["raise_exception"] = _raise_template_error
_SANDBOX.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
