"""One prompt of a job, from the keys of a JSON object or the columns of a row."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from infiniops_jax.cli.entry_options import OPTION_KEYS, UNSUPPORTED, merge_options, refuse_unless_neutral
from infiniops_jax.cli.values import Expected, Reader, boolean, json_object, json_value, list_of, quote, text
from infiniops_jax.llama import Chat
from infiniops_jax.text.messages import is_conversation


@dataclass(frozen=True, slots=True)
class Entry:
    """One prompt of a job, with its own id and options."""

    place: str  # How a message names it, such as "Line 3 of job.csv".
    prompt: str | Chat | list[int]
    id: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)  # Its own, which win over the flags.
    keys: Mapping[str, str] = field(default_factory=dict)  # Of the options that it gave under other names.


def to_entry(place: str, value: Any) -> Entry:
    """`value` is a text or an object. Any of an object's values may be spelled as text, as in a cell."""
    try:
        given = _known_values({"prompt": value} if isinstance(value, str) else value)
        return Entry(place, _prompt(given), given.get("id"), *merge_options(given))
    except ValueError as error:
        raise ValueError(f"{place}: {str(error).removesuffix('.')}.") from None


def _id(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise Expected("valid JSON") from None
    return value


PROMPT_KEYS = {
    "prompt": text,
    "messages": json_value("a list of objects with a role", is_conversation),
    "token_ids": json_value("a list of integers", list_of(int)),
}
_TEMPLATE_VARIABLES = {
    "tools": json_value("a list of objects", list_of(dict)),
    "add_generation_prompt": boolean,
    "continue_final_message": boolean,
}
_CHAT_KEYS = {"system": text, "chat_template_kwargs": json_object, **_TEMPLATE_VARIABLES}
_READERS: dict[str, Reader] = {"id": _id, **PROMPT_KEYS, **_CHAT_KEYS, **OPTION_KEYS}


def _fold(name: str) -> str:
    return re.sub(r"(?<!^)[\s_-]", "", name.strip().lower())


_KEYS = {_fold(key): key for key in (*_READERS, *UNSUPPORTED)}


@lru_cache(maxsize=1024)
def known_key(name: str) -> str | None:
    """`max_tokens` for "Max Tokens" or "maxTokens". None for a name that is the user's own."""
    return _KEYS.get(_fold(name))


def _known_values(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"it must be a text or an object, got {quote(record)}")
    given = {}
    for name, value in record.items():
        key = known_key(name)
        is_unset = value is None or (key not in PROMPT_KEYS and value in ("", [], {}))
        if key is None or is_unset or (name != key and key in record):
            continue
        if key in UNSUPPORTED:
            refuse_unless_neutral(name, value, UNSUPPORTED[key])
            continue
        try:
            given[key] = _READERS[key](value)
        except Expected as expected:
            raise ValueError(f"`{name}` must be {expected}, got {quote(value)}") from None
    if sum(key in given for key in PROMPT_KEYS) != 1:
        names = ", ".join(name for name, value in record.items() if value is not None)
        raise ValueError(
            f"it must have just one of {', '.join(PROMPT_KEYS)}, and has {names or 'nothing':.80}"
        )
    return given


def _prompt(given: dict[str, Any]) -> str | Chat | list[int]:
    chat_keys = [key for key in _CHAT_KEYS if key in given]
    if "token_ids" in given:
        if chat_keys:
            raise ValueError(
                f"`{chat_keys[0]}` is for the chat template, which `token_ids` do not go through"
            )
        return given["token_ids"]
    if "prompt" in given and not given["prompt"].strip():
        raise ValueError("it is empty, and must hold a prompt")
    if "prompt" in given and not chat_keys:
        return given["prompt"]

    messages = given.get("messages") or [{"role": "user", "content": given["prompt"]}]
    if "system" in given:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": given["system"]}, *messages]
        elif messages[0].get("content") != given["system"]:
            raise ValueError("it has `system`, and `messages` starts with another system message. Keep one")
    variables = {key: given[key] for key in _TEMPLATE_VARIABLES if key in given}
    return Chat(messages, given.get("chat_template_kwargs", {}) | variables)
