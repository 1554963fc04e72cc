"""An entry's sampling options, under our names and those of vLLM and OpenAI."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from infiniops_jax.cli.values import (
    Expected,
    Reader,
    boolean,
    integer,
    json_object,
    json_value,
    list_of,
    number,
    quote,
    text,
)

Options = dict[str, Any]  # Keywords of `SamplingParams`.
GRAMMARS = "json_schema", "regex"


def _top_k(value: Any) -> int:
    return 0 if (count := integer(value)) == -1 else count  # vLLM's other spelling of "off".


def _stops(value: Any) -> list[str]:
    # Text such as "[END]" or "]" is one stop string.
    if isinstance(value, str) and not re.fullmatch(r"""\s*\[\s*(["'].*["']\s*)?]\s*""", value, re.DOTALL):
        return [value]
    return json_value("a text or a list of texts", list_of(str))(value)


def _token_ids(value: Any) -> list[int]:
    with suppress(Expected):
        return [integer(value)]
    return json_value("a token id or a list of them", list_of(int))(value)


def _logit_bias(value: Any) -> dict[int, float]:
    given = json_object(value)
    with suppress(Expected):
        biases = {integer(token): number(bias) for token, bias in given.items()}
        if len(biases) == len(given) and all(
            token >= 0 and bias < math.inf for token, bias in biases.items()
        ):
            return biases
    raise Expected("an object from token ids to numbers below inf")


def _switch_or_count(value: Any) -> bool | int:
    """OpenAI's chats and `SamplingParams` have a boolean where vLLM has a count."""
    for read in (integer, boolean):
        with suppress(Expected):
            return read(value)
    raise Expected("true, false or a count")


def _logprobs(value: Any) -> Options:
    given = _switch_or_count(value)
    return {} if given is True else {"top_logprobs": int(given)}  # Every result has its own tokens'.


def _prompt_logprobs(value: Any) -> Options:
    if isinstance(given := _switch_or_count(value), bool):
        return {"prompt_logprobs": given}
    if given < 0:
        raise Expected("true, false or a count")
    return {"prompt_logprobs": True} | ({"top_logprobs": given} if given else {})


def _response_format(value: Any) -> Options:
    match json_object(value):
        case {"type": "text"}:
            return dict.fromkeys(GRAMMARS)
        case {"type": "json_object", **rest} if "schema" not in rest:
            return {"json_schema": {"type": "object"}}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return {"json_schema": schema}
    raise Expected('of the type "text" or "json_object", or "json_schema" with a `json_schema.schema`')


def _structured_outputs(value: Any) -> Options:
    # A dump of vLLM's class lists its unused fields too.
    match [(key, part) for key, part in json_object(value).items() if part is not None and part is not False]:
        case []:
            return {}
        case [("json", schema)]:
            with suppress(Expected):
                return {"json_schema": json_object(schema)}
        case [("regex", str(regex))]:
            return {"regex": regex}
        case [("json_object", True)]:
            return {"json_schema": {"type": "object"}}
    raise Expected("an object with just one of `json` (a schema), `regex` and `json_object`")


def _sets(option: str, read: Reader) -> Callable[[Any], Options]:
    return lambda value: {option: read(value)}


_SAME_NAMES = {
    **dict.fromkeys(["max_new_tokens", "min_new_tokens", "n", "seed", "top_logprobs"], integer),
    **dict.fromkeys(["temperature", "top_p", "min_p"], number),
    **dict.fromkeys(["repetition_penalty", "presence_penalty", "frequency_penalty"], number),
    "top_k": _top_k,
    "logit_bias": _logit_bias,
    "stop": _stops,
    "stop_token_ids": _token_ids,
    "ignore_eos": boolean,
    "json_schema": json_object,
    "regex": text,
}
# For each key, what reads its value and gives the options that it sets.
OPTION_KEYS: dict[str, Callable[[Any], Options]] = {
    **dict.fromkeys(["max_tokens", "max_completion_tokens"], _sets("max_new_tokens", integer)),
    "min_tokens": _sets("min_new_tokens", integer),
    **{name: _sets(name, read) for name, read in _SAME_NAMES.items()},
    "logprobs": _logprobs,
    "prompt_logprobs": _prompt_logprobs,
    "response_format": _response_format,
    **dict.fromkeys(["structured_outputs", "guided_decoding"], _structured_outputs),
    "guided_json": _sets("json_schema", json_object),
    "guided_regex": _sets("regex", text),
}

# Options of vLLM, OpenAI and transformers that we lack, each with the value that asks for nothing.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["best_of", "num_beams", "num_return_sequences", "typical_p", "length_penalty"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "min_length"], 0),
    **dict.fromkeys(["echo", "use_beam_search", "include_stop_str_in_output"], False),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens", "detokenize"], True),
    **dict.fromkeys(["allowed_token_ids", "bad_words", "bad_words_ids", "guided_choice", "guided_grammar"]),
    **dict.fromkeys(["logprob_token_ids", "logits_processors", "repetition_detection"]),
    **dict.fromkeys(["truncate_prompt_tokens", "thinking_token_budget", "reasoning_effort"]),
    **dict.fromkeys(["do_sample", "max_length", "max_output_tokens", "stop_sequences", "stop_strings"]),
    **dict.fromkeys(["sampling_params", "generation_config", "extra_body", "functions", "function_call"]),
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}


def refuse_unless_neutral(name: str, value: Any, neutral: Any) -> None:
    read = {bool: boolean, int: number}.get(type(neutral))
    with suppress(Expected):
        if (read(value) if read else value) == neutral:
            return
    raise ValueError(
        f"the option `{name}` is not supported, got {quote(value)}. "
        "Remove it, or rename it if it is your own data"
    )


def merge_options(given: Mapping[str, Any]) -> tuple[Options, dict[str, str]]:
    """The options that an entry's keys set, and the key of each one that came under another name."""
    options: Options = {}
    keys: dict[str, str] = {}
    for key in filter(given.__contains__, OPTION_KEYS):
        for option, value in given[key].items():
            if options.get(option) is None or (key == "prompt_logprobs" and value > options[option]):
                options[option], keys[option] = value, key
            elif value not in (None, options[option]) and key != "prompt_logprobs":  # One count serves both.
                raise ValueError(f"`{keys[option]}` and `{key}` mean the same, and differ. Keep one")
    return options, {option: key for option, key in keys.items() if key != option}
