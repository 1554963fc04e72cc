"""A checkpoint's chat templates, and the special tokens that they are given."""

from collections.abc import Mapping, Sequence
from typing import Any

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.hub import NotCachedError
from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.text.rendered_chat import RenderedChat, TemplateSource

Conversation = Sequence[Mapping[str, Any]]

TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class ChatTemplate:
    """A model's chat templates. Each is compiled on first use, so that a model with a broken one loads."""

    def __init__(self, files: ModelFiles) -> None:
        self.sources: dict[str, str] = {}
        self._not_cached: str | None = None
        try:
            texts = {name: files.text(path) for name, path in TEMPLATE_FILES.items()}
            self.sources = {name: text for name, text in texts.items() if text is not None}
        except NotCachedError as error:  # Only a chat needs the template.
            self._not_cached = str(error)
        self._files = (
            TEMPLATE_FILES if self.sources else dict.fromkeys(TEMPLATE_FILES, "tokenizer_config.json")
        )
        with files.settings("tokenizer_config.json") as settings:
            self.sources = self.sources or _named_sources(settings)
            self.special_tokens = _special_tokens(settings)
        self.reads_token_map = "added_tokens_decoder" not in settings  # A tokenizer from before that key.
        if self.reads_token_map:
            with files.settings("special_tokens_map.json") as token_map:
                self.special_tokens |= _special_tokens(token_map)

    def source(self, name: str) -> str | None:
        """None if the model has no such template. A `NotCachedError` if there is no telling."""
        if self._not_cached:
            raise NotCachedError(self._not_cached)
        return self.sources.get(name)

    def render(self, conversation: Conversation, variables: Mapping[str, Any]) -> RenderedChat:
        name = "tool_use" if variables.get("tools") is not None and "tool_use" in self.sources else "default"
        if (source := self.source(name)) is None:
            raise ValueError("the model has no chat template")
        return RenderedChat(
            TemplateSource(source, self._files[name], self.special_tokens), conversation, variables
        )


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
