"""Keeps a chat's data from spelling the tokens that give the chat its structure.

The template is rendered twice: with the data as it is, and with a mask over each character of the data
that could begin a control token. The first text is the prompt. The control tokens that the second has
in the same places are the template's own, and any others are encoded as ordinary text.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property

import tokenizers

_BRACKETS = "<["
# Tags such as `<think>` and `<tool_call>` are part of a message's text, and do not match.
_TURN_DELIMITER = re.compile(r"<[|\uff5c].+[|\uff5c]>|\[/?[A-Z_]+\]|<(start|end)_of_\w+>")
_PRIVATE_USE = 0xF0000  # The first of 65,534 characters that no normalizer changes.


class ControlTokens:
    """The tokens that give a chat its structure."""

    def __init__(
        self, backend: tokenizers.Tokenizer, named: Collection[str], templates: Iterable[str]
    ) -> None:
        """They are the special tokens, the added tokens in `named`, and the delimiters in `templates`.

        Some checkpoints do not mark the tokens of the last two kinds as special.
        """
        self._backend, self._added, source = backend, backend.get_added_tokens_decoder(), "\n".join(templates)
        self._spellings = {
            id: text
            for id, token in self._added.items()
            if (text := token.content).strip()
            and (token.special or text in named or (_TURN_DELIMITER.fullmatch(text) and text in source))
        }
        spellings = self._spellings.values()
        self._any_spelling = _any_of(spellings)
        # A template may join, trim or cut strings, so every bracket is masked, whatever follows it.
        self._any_start = _any_of({text[0] if text[0] in _BRACKETS else text for text in spellings})

    def may_begin_in(self, text: str) -> bool:
        return self._any_start.search(text) is not None

    def mask(self, text: str) -> str:
        """The same length, also as JSON, and no control token can begin in it."""
        return self._any_start.sub(lambda match: "~" + match[0][1:], text)

    def find_all(self, text: str) -> list[str]:
        return self._any_spelling.findall(text)

    def lines_up(self, text: str, masked: str) -> bool:
        """Whether `text` has each control token of `masked` in the same place."""
        matches = self._any_spelling.finditer(masked)
        return len(text) == len(masked) and all(text.startswith(m[0], m.start()) for m in matches)

    def encode(self, text: str, masked: str) -> list[int]:
        """The ids of `text`, with only those control tokens that `masked` spells in the same place."""
        encoding = self._backend.encode(text, add_special_tokens=False)
        ids = encoding.ids
        places = [
            (id, masked.find(self._spellings[id], *span))
            for index, id in enumerate(ids)
            if id in self._spellings and (span := encoding.token_to_chars(index))
        ]
        if all(start >= 0 for _, start in places):
            return ids
        pieces: list[str] = []
        end = 0
        for id, start in places:
            if start >= 0:
                pieces += text[end:start], self._aliases[id]
                end = start + len(self._spellings[id])
        renamed, original_ids = self._renamed
        ids = renamed.encode("".join(pieces) + text[end:]).ids
        return [each for id in ids for each in original_ids.get(id, (id,))]

    @cached_property
    def _aliases(self) -> dict[int, str]:
        secret = "".join(chr(_PRIVATE_USE + secrets.randbits(15)) for _ in range(8))
        return {id: secret + chr(_PRIVATE_USE + index) for index, id in enumerate(self._spellings)}

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, dict[int | None, list[int]]]:
        """The tokenizer with a secret alias for each control token, and the ids that its own stand for.

        It encodes a whole chat at once. Encoding the pieces between tokens would change where
        SentencePiece adds a space, and which spaces a token strips.
        """
        model = self._backend.model
        renamed = tokenizers.Tokenizer(model)
        renamed.normalizer, renamed.pre_tokenizer = self._backend.normalizer, self._backend.pre_tokenizer
        texts = {id: self._aliases.get(id, token.content) for id, token in self._added.items()}
        renamed.add_tokens([_respelled(token, texts[id]) for id, token in self._added.items()])
        original_ids = {renamed.token_to_id(text): [id] for id, text in texts.items()}
        # A model may have a control token's spelling among its own pieces. Only the unknown token stays.
        unknown = {token.id for token in model.tokenize(chr(_PRIVATE_USE))}
        for id, text in self._spellings.items():
            if model.token_to_id(text) == id and id not in unknown:
                original_ids[id] = [token.id for character in text for token in model.tokenize(character)]
        return renamed, original_ids


def _respelled(token: tokenizers.AddedToken, text: str) -> tokenizers.AddedToken:
    flags = {name: getattr(token, name) for name in ("lstrip", "rstrip", "normalized")}
    return tokenizers.AddedToken(text, single_word=token.single_word and text == token.content, **flags)


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or r"(?!)")
