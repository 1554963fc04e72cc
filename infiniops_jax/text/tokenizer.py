"""Text to tokens and back."""

import numbers
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.text.chat_template import ChatTemplate, Conversation
from infiniops_jax.text.control_tokens import ControlTokens
from infiniops_jax.text.detokenizer import Detokenizer, Vocabulary
from infiniops_jax.text.messages import is_conversation
from infiniops_jax.text.plain_data import MAX_CHARACTERS
from infiniops_jax.text.tokenizer_files import TokenizerFiles

_CHUNK = 2**16  # Characters. The library takes about 200 bytes for each one that it encodes.
_TOKENS_PER_BOUNDARY = 64  # More than a boundary between two chunks can add.
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens", "chat_control_tokens")
# Options of transformers' `apply_chat_template`, each with the value at which it gives what ours does.
_FIXED_OPTIONS = {"tokenize": True, "return_dict": False, "return_tensors": None}


class Tokenizer:
    """A model's tokenizer and chat template.

    Attributes:
        end_tokens: The id of the tokenizer's `eos_token`, if it names one.
    """

    def __init__(self, path: Path, files: ModelFiles) -> None:
        """`path` is `tokenizer.json`, and `files` gives what goes with it."""
        try:
            self._backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises no narrower class.
            raise ValueError(f"{path} is not a tokenizer: {error}.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        with files.settings("tokenizer_config.json") as settings:
            self._add_listed_tokens(settings.section("added_tokens_decoder"))
        self._template = ChatTemplate(files)
        self._files = TokenizerFiles(files, self._template.reads_token_map)
        self._vocabulary = Vocabulary(self._backend)
        named = self._template.special_tokens
        self._control = ControlTokens(
            self._backend, [*named.values(), *_listed_spellings(settings)], self._template.sources.values()
        )
        end = self._backend.token_to_id(named["eos_token"]) if "eos_token" in named else None
        self.end_tokens = frozenset(() if end is None else (end,))

    @property
    def chat_template(self) -> str | None:
        """The template's source, or `None` if the model has none."""
        return self._template.source("default")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids that `generate` runs for `text`. A special token's spelling gives that token."""
        if not isinstance(text, str):
            raise ValueError(f"`text` must be a string, got {reprlib.repr(text)}.")
        return self._encode_text(text, None, add_special_tokens)

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, without special tokens, the end token or an unfinished last character."""
        tokens = np.asarray(ids)
        is_integers = tokens.ndim == 1 and (tokens.dtype.kind in "iu" or not tokens.size)
        if not (is_integers and ((tokens >= 0) & (tokens < 2**32)).all()):
            raise ValueError(f"`ids` must be a list of token ids, got {reprlib.repr(ids)}.")
        return Detokenizer(self._vocabulary, self.end_tokens).decode(tokens.tolist())

    def token_bytes(self, token: int) -> bytes:
        """What one token adds in the middle of a text. They may be a part of a character.

        A special token gives its spelling, and an id that the tokenizer lacks gives nothing.
        """
        if not (isinstance(token, numbers.Integral) and 0 <= token < 2**32):
            raise ValueError(f"`token` must be a token id, got {reprlib.repr(token)}.")
        return self._vocabulary.own_bytes(int(token))

    def apply_chat_template(self, messages: Conversation, **variables: Any) -> list[int]:
        """The ids that `chat` runs for one conversation.

        Args:
            messages: A list of messages such as `{"role": "user", "content": "Hello"}`.
            **variables: For the template, such as `tools`. With `add_generation_prompt=False`, the ids
                do not open the assistant's turn. With `continue_final_message=True`, they end inside
                the last message.
        """
        if not is_conversation(messages):
            raise ValueError(
                f"`messages` must be a list of messages with a 'role', got {reprlib.repr(messages)}."
            )
        for name, value in _FIXED_OPTIONS.items():
            if variables.get(name, value) != value:
                raise ValueError(
                    f"`apply_chat_template` gives a list of ids, got {name}={variables[name]!r}."
                )
        try:
            return self._encode_chat(messages, variables, None)
        except ValueError as error:
            raise ValueError(f"The conversation: {error}.") from None

    def _encode_text(self, text: str, max_tokens: int | None, add_special_tokens: bool = True) -> list[int]:
        self._check_text(text, max_tokens)
        return self._backend.encode(text, add_special_tokens=add_special_tokens).ids

    def _encode_chat(
        self, messages: Conversation, variables: Mapping[str, Any], max_tokens: int | None
    ) -> list[int]:
        chat = self._template.render(messages, variables)
        self._check_text(chat.text, max_tokens)
        return self._control.encode(chat.text, chat.masked_text(self._control))

    def _check_text(self, text: str, max_tokens: int | None) -> None:
        """Refuses a text that is sure to have more than `max_tokens`, without encoding all of it."""
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"the text has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
        text.encode()  # A lone surrogate is a ValueError here, and an obscure TypeError in the library.
        if max_tokens is None or len(text) <= max(_CHUNK, max_tokens):
            return
        least_tokens = 0
        for start in range(0, len(text), _CHUNK):
            chunk = self._backend.encode(text[start : start + _CHUNK], add_special_tokens=False)
            least_tokens += len(chunk) - _TOKENS_PER_BOUNDARY
            if least_tokens > max_tokens:
                raise ValueError(
                    f"its {len(text):,} characters leave no room: they make more than {max_tokens} tokens, "
                    "which is all that the model's context or the KV cache holds"
                )

    def _add_listed_tokens(self, by_id: Settings) -> None:
        """Fine-tuned models may list tokens that their `tokenizer.json` does not have."""
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        for key in sorted(by_id, key=int):
            entry = by_id.section(key)
            if (text := entry.text("content")) and text not in known:
                names = entry.keys() & {"single_word", "lstrip", "rstrip", "normalized", "special"}
                self._backend.add_tokens([tokenizers.AddedToken(text, **{n: entry.flag(n) for n in names})])


def _listed_spellings(settings: Settings) -> list[Any]:
    tokens = [token for key in _TOKEN_LISTS if isinstance(settings.get(key), list) for token in settings[key]]
    return [token.get("content") if isinstance(token, dict) else token for token in tokens]
