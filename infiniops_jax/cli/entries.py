"""One prompt of a job, from the keys of a JSON object or the columns of a row."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from infiniops_jax.checkpoint.json_text import parse_json
from infiniops_jax.llama import Chat, SamplingParams
from infiniops_jax.text.messages import is_conversation


@dataclass(frozen=True, slots=True)
class Entry:
    """One prompt of a job, with its own id and options."""

    place: str  # How a message names it, such as "Line 3 of job.csv".
    prompt: str | Chat | list[int]
    id: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)  # Its own, which win over the flags.


def to_entry(place: str, value: Any) -> Entry:
    """`value` is a text or an object. Any of an object's values may be spelled as text, as in a cell."""
    try:
        given = _known_values({"prompt": value} if isinstance(value, str) else value)
        return Entry(place, _prompt(given), given.get("id"), _options(given))
    except ValueError as error:
        raise ValueError(f"{place}: {str(error).removesuffix('.')}.") from None


class _Expected(Exception):
    """The error for a bad value. Its message says what the value must be."""


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise _Expected("text")
    return value


def _id(value: Any) -> Any:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise _Expected("valid JSON") from None
    return value


def _integer(value: Any) -> int:
    # Tables write 20 as 20.0 or 20,00. But 1.000 and 1,000 are each 1 in one country, and 1000 in another.
    if isinstance(value, str) and (digits := re.fullmatch(r"\s*([-+]?\d+)([.,]00?)?\s*", value)):
        return int(digits[1])
    if isinstance(value, str) and re.fullmatch(r"\s*\d(\.\d{1,5})?[eE]\+?0?[0-5]\s*", value):
        value = float(value)  # In larger ones, a spreadsheet has dropped digits.
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise _Expected("an integer, in digits alone")


def _length(value: Any) -> int:
    if (length := _integer(value)) < 1:
        raise _Expected("1 or more")
    return length


def _number(value: Any) -> float:
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        raise _Expected("a number") from None


def _boolean(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "false", "1", "0"):
        raise _Expected("true or false")
    return word in ("true", "1")


def _json(expected: str, is_valid: Callable[[Any], bool]) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        try:
            value = parse_json(value) if isinstance(value, str) else value
        except json.JSONDecodeError:
            raise _Expected(f"{expected}, in JSON") from None
        if not is_valid(value):
            raise _Expected(expected)
        return value

    return read


def _list_of(kind: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(type(item) is kind for item in value)


def _stops(value: Any) -> list[str]:
    # Text such as "[END]" or "]" is one stop string.
    if isinstance(value, str) and not re.fullmatch(r"""\s*\[\s*(["'].*["']\s*)?]\s*""", value, re.DOTALL):
        return [value]
    return _json("a text or a list of texts", _list_of(str))(value)


PROMPT_KEYS = {
    "prompt": _text,
    "messages": _json("a list of objects with a role", is_conversation),
    "token_ids": _json("a list of integers", _list_of(int)),
}
_TEMPLATE_VARIABLES = {
    "tools": _json("a list of objects", _list_of(dict)),
    "add_generation_prompt": _boolean,
    "continue_final_message": _boolean,
}
_CHAT_KEYS = {
    "system": _text,
    "chat_template_kwargs": _json("an object", lambda value: isinstance(value, dict)),
    **_TEMPLATE_VARIABLES,
}
_LENGTH_KEYS = dict.fromkeys(("max_tokens", "max_new_tokens", "max_completion_tokens"), _length)
_OPTION_KEYS = {
    "temperature": _number,
    "top_k": _integer,
    "top_p": _number,
    "seed": _integer,
    "stop": _stops,
    "ignore_eos": _boolean,
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "id": _id,
    **PROMPT_KEYS,
    **_CHAT_KEYS,
    **_LENGTH_KEYS,
    **_OPTION_KEYS,
}

# Options of vLLM, OpenAI and transformers that we lack, each with the value that asks for nothing.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["n", "best_of", "num_beams", "num_return_sequences", "typical_p"], 1),
    **dict.fromkeys(["repetition_penalty", "length_penalty"], 1),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "min_p", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["min_tokens", "min_new_tokens", "min_length", "top_logprobs"], 0),
    **dict.fromkeys(["logprobs", "echo", "use_beam_search", "include_stop_str_in_output"], False),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens", "detokenize"], True),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids", "logit_bias", "bad_words", "bad_words_ids"]),
    **dict.fromkeys(["prompt_logprobs", "logprob_token_ids", "logits_processors", "repetition_detection"]),
    **dict.fromkeys(["structured_outputs", "guided_decoding", "guided_json", "guided_regex"]),
    **dict.fromkeys(["guided_choice", "guided_grammar", "json_schema", "regex"]),
    **dict.fromkeys(["truncate_prompt_tokens", "thinking_token_budget", "reasoning_effort"]),
    **dict.fromkeys(["do_sample", "max_length", "max_output_tokens", "stop_sequences", "stop_strings"]),
    **dict.fromkeys(["sampling_params", "generation_config", "extra_body", "functions", "function_call"]),
    "response_format": {"type": "text"},
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}


def _fold(name: str) -> str:
    return re.sub(r"(?<!^)[\s_-]", "", name.strip().lower())


_KEYS = {_fold(key): key for key in (*_READERS, *_UNSUPPORTED)}


@lru_cache(maxsize=1024)
def known_key(name: str) -> str | None:
    """`max_tokens` for "Max Tokens" or "maxTokens". None for a name that is the user's own."""
    return _KEYS.get(_fold(name))


def _known_values(record: Any) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise ValueError(f"it must be a text or an object, got {_quote(record)}")
    given = {}
    for name, value in record.items():
        key = known_key(name)
        is_unset = value is None or (key not in PROMPT_KEYS and value in ("", [], {}))
        if key is None or is_unset or (name != key and key in record):
            continue
        if key in _UNSUPPORTED:
            if not _asks_for_nothing(value, _UNSUPPORTED[key]):
                raise ValueError(
                    f"the option `{name}` is not supported, got {_quote(value)}. "
                    "Remove it, or rename it if it is your own data"
                )
            continue
        try:
            given[key] = _READERS[key](value)
        except _Expected as expected:
            raise ValueError(f"`{name}` must be {expected}, got {_quote(value)}") from None
    if sum(key in given for key in PROMPT_KEYS) != 1:
        names = ", ".join(name for name, value in record.items() if value is not None)
        raise ValueError(
            f"it must have just one of {', '.join(PROMPT_KEYS)}, and has {names or 'nothing':.80}"
        )
    return given


def _asks_for_nothing(value: Any, neutral: Any) -> bool:
    try:
        read = {bool: _boolean, int: _number}.get(type(neutral))
        return (read(value) if read else value) == neutral
    except _Expected:
        return False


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


def _options(given: dict[str, Any]) -> dict[str, Any]:
    options = {key: given[key] for key in _OPTION_KEYS if key in given}
    lengths = {key: given[key] for key in _LENGTH_KEYS if key in given}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{' and '.join(f'`{key}`' for key in lengths)} mean the same, and differ. Keep one")
    if lengths:
        options["max_new_tokens"] = lengths.popitem()[1]
    if options.get("top_k") == -1:  # vLLM's other spelling of "off".
        options["top_k"] = 0
    if options:
        SamplingParams(**options)  # Checks the ranges while the place is known.
    return options


def _quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:60]
