"""Checks a chat's messages, and puts them in the form that its template reads."""

import re
import reprlib
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from infiniops_jax.text.plain_data import PlainCopier, fields_of

Message = dict[str, Any]
Render = Callable[[list[Message]], str]  # Raises a ValueError if the template fails.

_REASONING_NAMES = ("reasoning_content", "thinking", "reasoning")
_TOOL_ROLES = ("tool", "ipython", "function")


def is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all("role" in (fields_of(message) or ()) for message in value)


def plain_messages(conversation: Sequence[Any], copier: PlainCopier) -> list[Message]:
    messages = []
    for index, given in enumerate(conversation):
        fields = fields_of(given) or {}
        # Chat APIs send fields such as `tool_calls` as null, and templates test for their presence.
        keeps_null = "content" if fields.get("tool_calls") is not None else None
        present = {key: value for key, value in fields.items() if value is not None or key == keeps_null}
        message = copier.copy(present, f"messages[{index}]")
        content = message.get("content")
        if isinstance(content, str) and not isinstance(fields["content"], str):
            raise ValueError(
                f"message {index} has content of type {type(fields['content']).__name__}, not text"
            )
        if (parts := _parts(message)) is not None:
            message["content"] = [_text_part(part, index) for part in parts]
        if names := [name for name in _REASONING_NAMES if name in message]:
            message = {"thinking": message[names[0]], **message, "reasoning_content": message[names[0]]}
        messages.append(message)
    return messages


def _parts(message: Message) -> Sequence[Any] | None:
    """The content's parts. A tool's result may be a list or a dict of any other data."""
    content, is_result = message.get("content"), message.get("role") in _TOOL_ROLES
    if isinstance(content, dict):
        return [content] if "type" in content and not is_result else None
    if not isinstance(content, list | tuple):
        return None
    if is_result and not (content and all(isinstance(part, dict) and "type" in part for part in content)):
        return None
    return content


def _text_part(part: Any, index: int) -> dict[str, Any]:
    match part:
        case str():
            return {"type": "text", "text": part}
        case {"type": "text", "text": str()}:
            return part
        case {"type": kind} if kind != "text":
            raise ValueError(
                f"message {index} has a part of type {kind!r:.60}, and the model takes only 'text'"
            )
    raise ValueError(
        f"message {index} has a part that is not {{'type': 'text', 'text': ...}}: {reprlib.repr(part)}"
    )


def fit_to_template(messages: list[Message], render: Render) -> list[Message]:
    """Templates differ in the content that they take, and nothing but a trial tells."""
    return _fit_missing_content(_fit_parts(messages, render), render)


def _fit_parts(messages: list[Message], render: Render) -> list[Message]:
    parts = {index: found for index, message in enumerate(messages) if (found := _parts(message)) is not None}
    if not parts:
        return messages
    texts = {index: "\n".join(part["text"] for part in parts[index]) for index in parts}
    fitted = _with_content(messages, texts)
    as_text = _with_content(fitted, dict.fromkeys(_lacking_content(messages), ""))
    try:
        read = _count_parts_read(as_text, parts, render)
    except ValueError:  # It may take parts from some roles only.
        read = {}
        for role in dict.fromkeys(str(messages[index]["role"]) for index in parts):
            own = {index: parts[index] for index in parts if str(messages[index]["role"]) == role}
            with suppress(ValueError):
                read |= _count_parts_read(as_text, own, render)
    lists = {
        index: parts[index] if count == len(parts[index]) else [{"type": "text", "text": texts[index]}]
        for index, count in read.items()
    }
    return _with_content(fitted, lists)


def _count_parts_read(
    messages: list[Message], parts: dict[int, Sequence[Any]], render: Render
) -> dict[int, int]:
    """For each message whose parts the template reads one by one, how many it prints."""
    tag = _unique_tag()
    # A template that prints the decoy has printed the list as data.
    trial = {
        index: [
            {"type": "text", "text": f"{tag}.{index}.{n}.", "decoy": f"{tag}.{index}."}
            for n in range(len(own))
        ]
        for index, own in parts.items()
    }
    printed: dict[int, set[str]] = {}
    for index, number in re.findall(rf"{tag}\.(\d+)\.(\d*)", render(_with_content(messages, trial))):
        printed.setdefault(int(index), set()).add(number)
    return {index: len(numbers) for index, numbers in printed.items() if "" not in numbers}


def _fit_missing_content(messages: list[Message], render: Render) -> list[Message]:
    if not (lacking := _lacking_content(messages)):
        return messages
    with_empty_text = _with_content(messages, dict.fromkeys(lacking, ""))
    try:
        text = render(messages)
    except ValueError:
        return with_empty_text
    with suppress(ValueError):
        if "None" in text and text.count("None") > render(with_empty_text).count("None"):
            return with_empty_text  # To print the word is to fail too.
    return messages


def _lacking_content(messages: list[Message]) -> list[int]:
    return [index for index, m in enumerate(messages) if "tool_calls" in m and m.get("content") is None]


def _with_content(messages: list[Message], contents: dict[int, Any]) -> list[Message]:
    return [m | {"content": contents[index]} if index in contents else m for index, m in enumerate(messages)]


def render_unfinished(messages: list[Message], field: str, render: Render) -> str:
    """The chat's text, up to the end of `field` in its final message."""
    final, tag = dict(messages[-1]), _unique_tag()
    end = tag + " "  # The space shows whether the template trims the text.
    names = _REASONING_NAMES if field in _REASONING_NAMES else (field,)
    match next((final[name] for name in (field, *names) if name in final), None):
        case str(text):
            final |= {name: text + end for name in names if final.get(name) == text}
        case [*earlier, {"text": str(text)} as last]:
            final[field] = [*earlier, last | {"text": text + end}]
        case _:
            raise ValueError(
                f"`continue_final_message` is set, and the final message has no text under {field!r}"
            )
    kept, found, rest = render([*messages[:-1], final]).rpartition(tag)
    if not found:
        raise ValueError(
            "`continue_final_message` is set, and the template leaves out the end of the final message"
        )
    return kept if rest.startswith(" ") else kept.rstrip()


def _unique_tag() -> str:
    """Digits, which no filter changes."""
    return str(10**30 + secrets.randbelow(10**30))
