"""Turns tokens into bytes, and bytes into whole characters.

The `tokenizers` library decodes a run of byte tokens as one, so a bad byte spoils the whole run. Here
the library only spells tokens that are whole characters, and Python decodes the UTF-8.
"""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import filterfalse, islice
from typing import Any

import tokenizers

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
# ByteLevel writes a printable byte as its Latin-1 character, and the others from U+0100 on.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
# With these decoders, a token's text does not depend on which token comes before it.
_CONTEXT_FREE = {"ByteLevel", "ByteFallback", "Fuse", "Metaspace", "Replace", "Strip"}
_ANY_TOKEN = "a"


class Vocabulary:
    """The bytes of each token."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._model, self._decoder = backend, backend.model, backend.decoder
        added = backend.get_added_tokens_decoder()
        self.special = {id: token.content for id, token in added.items() if token.special}
        steps = _steps(json.loads(self._decoder.__getstate__())) if self._decoder else []
        kinds = {step["type"] for step in steps}
        self._is_byte_level, self._is_only_byte_level = "ByteLevel" in kinds, kinds == {"ByteLevel"}
        self._has_byte_tokens = "ByteFallback" in kinds or getattr(self._model, "byte_fallback", False)
        strips_the_end = any(step.get("stop") for step in steps)
        self.is_context_free = bool(kinds) and kinds <= _CONTEXT_FREE and not strips_the_end
        self._cache: dict[int, bytes] = {}

    def __contains__(self, token: int) -> bool:
        return token in self._cache or bool(self._piece(token))

    def spelling(self, token: int) -> str:
        """How a stop string names a token."""
        return self.own_bytes(token).decode(errors="replace")

    def own_bytes(self, token: int) -> bytes:
        if token in self.special:
            return self.special[token].encode()
        return self._decode(token, [_ANY_TOKEN]) if token in self else b""

    def bytes_of(self, token: int, previous: int | None) -> bytes:
        """What `token` adds after `previous`. SentencePiece drops a space if there is no token before."""
        if previous is None:
            return self._decode(token, [])
        if not self.is_context_free:
            return self._decode(token, [self._piece(previous)])
        return self._cache.get(token) or self._look_up(token)

    def joined_bytes(self, tokens: Iterable[int]) -> bytes:
        """What they add after any other, if `is_context_free`. Special and unknown tokens add nothing."""
        known = self._cache.get
        return b"".join([known(token) or self._look_up(token) for token in tokens])

    def _look_up(self, token: int) -> bytes:
        if token in self.special or token not in self:
            return b""
        self._cache[token] = data = self._decode(token, [_ANY_TOKEN])
        return data

    def _piece(self, token: int) -> str:
        return self._backend.id_to_token(token) or ""

    def _decode(self, token: int, before: list[str]) -> bytes:
        piece = self._piece(token)
        if self._is_byte_level:
            if self._model.id_to_token(token) is None or not _BYTE_OF.keys() >= set(piece):
                return piece.encode()  # An added token is stored as plain text.
            data = bytes(map(_BYTE_OF.__getitem__, piece))
            if self._is_only_byte_level or not data.isascii():
                return data
        elif self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(piece)):
            if not (data := bytes.fromhex(match[1])).isascii():
                return data
            piece = data.decode()
        join = self._decoder.decode if self._decoder else " ".join
        return join([*before, piece])[len(join(before)) if before else 0 :].encode()


def _steps(decoder: dict[str, Any]) -> list[dict[str, Any]]:
    if decoder["type"] == "Sequence":
        return [step for inner in decoder["decoders"] for step in _steps(inner)]
    return [decoder]


class Detokenizer:
    """A decoder of the tokens after `prompt`. Its text is the same however they are split between calls.

    Special tokens, `end_tokens` and ids that the tokenizer lacks have no text. Bytes that begin a
    character wait for the rest, and invalid ones become U+FFFD.
    """

    def __init__(
        self, vocabulary: Vocabulary, end_tokens: frozenset[int], prompt: Sequence[int] = ()
    ) -> None:
        self._vocabulary, self._end_tokens = vocabulary, end_tokens
        self._previous: int | None = None
        self._unfinished, self._prompt_is_unfinished = b"", False
        last_tokens = (token for token in reversed(prompt) if self._has_text(token))
        # A character has at most 4 bytes, so these hold any that the prompt leaves unfinished.
        self.decode(reversed(list(islice(last_tokens, 3))))
        self._prompt_is_unfinished = bool(self._unfinished)

    def decode(self, tokens: Iterable[int]) -> str:
        vocabulary, data = self._vocabulary, self._unfinished
        tokens = filterfalse(self._end_tokens.__contains__, tokens)
        if self._previous is None or not vocabulary.is_context_free:
            data += self._bytes_in_context(tokens)
        if vocabulary.is_context_free:
            data += vocabulary.joined_bytes(tokens)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        if text and self._prompt_is_unfinished:  # A character that the prompt broke is not the answer's.
            self._prompt_is_unfinished = False
            return text.removeprefix("\N{REPLACEMENT CHARACTER}")
        return text

    def _bytes_in_context(self, tokens: Iterator[int]) -> bytes:
        """Takes only the tokens whose bytes depend on what comes before them."""
        pieces = []
        for token in filter(self._has_text, tokens):
            pieces.append(self._vocabulary.bytes_of(token, self._previous))
            self._previous = token
            if self._vocabulary.is_context_free:
                break
        return b"".join(pieces)

    def _has_text(self, token: int) -> bool:
        vocabulary = self._vocabulary
        return token not in vocabulary.special and token not in self._end_tokens and token in vocabulary
