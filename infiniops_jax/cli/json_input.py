"""Reads the entries of a JSON array, or JSON values that follow each other as in JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from infiniops_jax.checkpoint.json_text import MAX_NESTING, parse_json
from infiniops_jax.cli.text_input import MAX_PROMPT_CHARACTERS, too_long

_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


def read_values(chunks: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """Each entry, after the name of its place."""
    text = _JsonCursor(chunks)
    if not text.take("["):
        while text.peek():
            place = f"Line {text.line} of {name}"
            yield place, text.value(place)
        return

    count = 0
    while not text.take("]"):
        if not text.peek():
            raise ValueError(f"Line {text.line} of {name}: the file ends before the `]` of its JSON array.")
        count += 1
        place = f"Item {count} (line {text.line}) of {name}"
        yield place, text.value(place)
        if not text.take(",") and text.peek() not in ("]", ""):
            raise ValueError(f"{place}: a `,` or `]` must follow it, got {text.peek()!r}.")
    if text.peek():
        raise ValueError(
            f"Line {text.line} of {name}: nothing may follow the JSON array that opens the file."
        )


def looks_like_json(first_line: str) -> bool:
    line = first_line.strip()
    opening = re.match(r'[\[{][\[{\s]*("|$)', line)
    return opening is not None and (
        line[-1] in "[]{}," or re.search(r'"(prompt|messages)"\s*:', line) is not None
    )


class _JsonCursor:
    """A place in a stream of JSON text.

    It holds only the text that one entry may need, because an array of any size may be on one line.
    """

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._position = chunks, "", 0
        self._has_all = False
        self.line = 1

    def peek(self) -> str:
        """The next character that is not white space, or none at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space
            self._move_to(space.end())
            if self._has_all or len(self._text) - self._position > MAX_PROMPT_CHARACTERS:
                return self._text[self._position : self._position + 1]
            self._read_on()

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self, place: str) -> Any:
        """The value that starts at the character that `peek` gave."""
        text, start = self._text, self._position
        try:
            try:
                value, end = _DECODER.raw_decode(text, start)
            except RecursionError:
                end = len(text)
            if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
                value = parse_json(text[start:end])  # For its limit on nesting.
        except json.JSONDecodeError as error:
            end = len(text) if error.msg.startswith("Unterminated") else error.pos
            if end - start <= MAX_PROMPT_CHARACTERS:
                line = self.line + text.count("\n", start, error.pos)
                problem = f"{error.msg.removesuffix(' at')} at line {line}, column {error.colno}"
                found = text[error.pos : error.pos + 30].partition("\n")[0]
                raise ValueError(f"{place}: it is not valid JSON: {problem}, got {found!r}.") from None
        except ValueError as error:
            raise ValueError(f"{place}: {error}.") from None
        if end - start > MAX_PROMPT_CHARACTERS:
            raise too_long(place)
        self._move_to(end)
        return value

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_on(self) -> None:
        """Reads more than an entry needs, so that the text is copied only a few times."""
        parts = [self._text[self._position :]]
        size = len(parts[0])
        for chunk in self._chunks:
            parts.append(chunk)
            size += len(chunk)
            if size > 1.5 * MAX_PROMPT_CHARACTERS:
                break
        else:
            self._has_all = True
        self._text, self._position = "".join(parts), 0
