"""Reads a batch job's prompts: lines of text, or for `.jsonl` one object a line."""

import json
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from infiniops_jax.llama.prompts import Chat, is_conversation

_KEYS = "prompt", "messages", "token_ids"


def read_prompts(source: str) -> dict[str, str | Chat | list[int]]:
    """The prompts in order, by the name of their line. `-` is stdin."""
    name, is_jsonl = "stdin" if source == "-" else source, source.lower().endswith(".jsonl")
    lines = _lines(sys.stdin.buffer.read() if source == "-" else Path(source).expanduser().read_bytes(), name)
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines:
        raise ValueError(f"{name} holds no prompts.")
    if not is_jsonl and re.match(rf'\s*\{{.*"({"|".join(_KEYS)})"\s*:', lines[0]):
        warnings.warn(f"{name} is read as lines of text. Only a .jsonl file holds objects.", stacklevel=1)

    prompts = {}
    for number, line in enumerate(lines, 1):
        if is_jsonl and not line.strip():
            continue
        place = f"Line {number} of {name}"
        try:
            prompts[place] = _from_object(line) if is_jsonl else _from_text(line)
        except ValueError as error:
            raise ValueError(f"{place}: {error}.") from None
    return prompts


def _lines(content: bytes, name: str) -> list[str]:
    try:
        text = content.decode(json.detect_encoding(content))  # UTF-8, 16 or 32, with or without a mark.
    except UnicodeDecodeError as error:
        number, byte = len(error.object[: error.start + 1].splitlines()), error.object[error.start]
        raise ValueError(
            f"Line {number} of {name}: the byte {byte:#x} is not {error.encoding}. Save the file as UTF-8."
        ) from None
    return re.split(r"\r\n|\r|\n", text)  # `splitlines` would also cut at characters that a prompt may hold.


def _from_text(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty, and must hold a prompt")
    return text


def _from_object(line: str) -> str | Chat | list[int]:
    try:
        entry: Any = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"it must be one JSON object: {error.msg}, column {error.colno}") from None
    given = [key for key in _KEYS if entry.get(key) is not None] if isinstance(entry, dict) else []
    if len(given) != 1:
        raise ValueError(f"it must be an object with just one of {', '.join(_KEYS)}, got {line:.60}")
    match given[0], entry[given[0]]:
        case "prompt", str(text):
            return _from_text(text)
        case "messages", messages if is_conversation(messages):
            return Chat(messages, {})
        case "token_ids", list(ids) if all(type(token) is int for token in ids):
            return ids
    expected = {
        "prompt": "text",
        "messages": "a list of objects with a role",
        "token_ids": "a list of integers",
    }
    raise ValueError(f"`{given[0]}` must be {expected[given[0]]}, got {json.dumps(entry[given[0]]):.60}")
