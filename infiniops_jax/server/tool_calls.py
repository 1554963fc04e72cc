"""Finds tool calls in an answer's text as it comes. They are in Qwen's format, which Hermes began:

<tool_call>
{"name": "get_weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

import json
from typing import NamedTuple

from infiniops_jax.server.fields import parse_json

OPEN_CALL, _CLOSE_CALL = "<tool_call>", "</tool_call>"
_OPEN_THOUGHT, _CLOSE_THOUGHT = "<think>", "</think>"


class ToolCall(NamedTuple):
    name: str
    arguments: str  # A JSON object.


class ToolCallParser:
    """Splits a text into content and calls, in the same way however the text is cut into pieces.

    A call that is malformed, or that the model only drafts while it thinks, stays in the content.
    White space before a call, and after the last one, is dropped. With `is_one_call`, the whole text
    is a call with no tags. `prompt_end` tells whether the template has opened a thought.
    """

    def __init__(self, is_one_call: bool = False, prompt_end: str = "") -> None:
        self._is_one_call = is_one_call
        self._held = ""  # An open call, or what may yet lead to one.
        self._is_thinking, self._follows_call = prompt_end.rstrip().endswith(_OPEN_THOUGHT), False

    def add(self, piece: str) -> tuple[str, list[ToolCall]]:
        """The content and the calls that this piece completes."""
        self._held += piece
        content, calls = "", []
        while not self._is_one_call:
            tags = [_CLOSE_THOUGHT] if self._is_thinking else [OPEN_CALL, _OPEN_THOUGHT]
            found = [(start, tag) for tag in tags if (start := self._held.find(tag)) >= 0]
            start, tag = min(found, default=(_start_of_unfinished(self._held, tags), ""))
            if tag in (_OPEN_THOUGHT, _CLOSE_THOUGHT):
                self._is_thinking = not self._is_thinking
                content += self._release(start + len(tag))
                continue
            content += self._release(len(self._held[:start].rstrip()))
            if not tag or (end := self._end_of_call()) is None:
                break
            if call := _as_call(self._held[:end].lstrip().removeprefix(OPEN_CALL).removesuffix(_CLOSE_CALL)):
                calls.append(call)
                self._held, self._follows_call = self._held[end:], True
            else:
                content += self._release(end)
        return content, calls

    def finish(self) -> tuple[str, list[ToolCall]]:
        """What was held back. A whole call counts even if its closing tag never came."""
        rest = self._held.strip()
        if (self._is_one_call or rest.startswith(OPEN_CALL)) and (
            call := _as_call(rest.removeprefix(OPEN_CALL))
        ):
            return "", [call]
        return "" if self._follows_call and not rest else self._held, []

    def _release(self, count: int) -> str:
        released, self._held = self._held[:count], self._held[count:]
        self._follows_call &= not released
        return released

    def _end_of_call(self) -> int | None:
        """The end of the first closing tag that is not inside a JSON string."""
        start = 0
        while (start := self._held.find(_CLOSE_CALL, start)) >= 0:
            quotes = self._held[:start].replace("\\\\", "").replace('\\"', "").count('"')
            start += len(_CLOSE_CALL)
            # A JSON string holds no line break, so a missing quote spoils only its own call.
            if quotes % 2 == 0 or self._held.endswith("\n" + _CLOSE_CALL, 0, start):
                return start
        return None


def _start_of_unfinished(text: str, tags: list[str]) -> int:
    """Where the text ends in the first part of a tag, or else its length."""
    start = text.rfind("<")
    return start if start >= 0 and any(tag.startswith(text[start:]) for tag in tags) else len(text)


def _as_call(text: str) -> ToolCall | None:
    try:
        match parse_json(text):
            case {"name": str(name), **rest} if isinstance(arguments := rest.get("arguments", {}), dict):
                return ToolCall(name, json.dumps(arguments, ensure_ascii=False))
    except ValueError:
        pass
    return None
