"""Text to tokens and back."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from infiniops_jax.llama.chat_template import ChatTemplate, Conversation
from infiniops_jax.llama.files import ModelFiles
from infiniops_jax.llama.settings import Settings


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
            self._add_listed_tokens(settings.section("added_tokens_decoder"))
        self._template = ChatTemplate(files)
        self.chat_template = self._template.sources.get("default")
        self.end_tokens: frozenset[int] = frozenset()

    def _add_listed_tokens(self, by_id: Settings) -> None:
        """Fine-tuned models may list tokens that their `tokenizer.json` does not have."""
        known = {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}
        for key in sorted(by_id, key=int):
            entry = by_id.section(key)
            if (text := entry.text("content")) and text not in known:
                names = entry.keys() & {"single_word", "lstrip", "rstrip", "normalized", "special"}
                self._tokenizer.add_tokens([tokenizers.AddedToken(text, **{n: entry.flag(n) for n in names})])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        text.encode()  # A lone surrogate is a ValueError here, and an obscure TypeError below.
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_chat(self, messages: Conversation, variables: Mapping[str, Any]) -> list[int]:
        text = self._template.render(messages, variables)
        return self.encode(text, add_special_tokens=False)  # The template has placed them.

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True)
