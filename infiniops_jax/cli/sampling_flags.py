"""The flags of `generate` that set the fields of `SamplingParams`."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any

from infiniops_jax.checkpoint.json_text import parse_json
from infiniops_jax.cli.flags import positive
from infiniops_jax.cli.text_input import MAX_PROMPT_CHARACTERS


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be an integer of 0 or more, got {text!r}")
    return int(text)


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    with suppress(ValueError):
        return int(token), float(bias)
    raise argparse.ArgumentTypeError(f"must be a token id and a number, such as 13=-2.5, got {text!r}")


def _flag(kind: Any, metavar: str, help: str, **settings: Any) -> dict[str, Any]:
    return {"type": kind, "metavar": metavar, "help": help, **settings}


def _switch(help: str) -> dict[str, Any]:
    return {"action": "store_true", "default": None, "help": help}


_FLAGS: dict[str, dict[str, Any]] = {
    "max_new_tokens": _flag(_count, "N", "default: until the model or its context ends"),
    "min_new_tokens": _flag(_count, "N", "no answer ends before it has this many"),
    "temperature": _flag(float, "T", "0 is greedy (default: the checkpoint's, else 0)"),
    "top_k": _flag(int, "K", "0 is off (default: the checkpoint's, else off)"),
    "top_p": _flag(float, "P", "1 is off (default: the checkpoint's, else off)"),
    "min_p": _flag(float, "P", "0 is off (default: the checkpoint's, else off)"),
    "repetition_penalty": _flag(float, "X", "1 is off (default: the checkpoint's, else off)"),
    "presence_penalty": _flag(float, "X", "from -2 to 2 (default: 0)"),
    "frequency_penalty": _flag(float, "X", "from -2 to 2 (default: 0)"),
    "logit_bias": _flag(_bias, "ID=BIAS", "added to those tokens' logits", nargs="+", action="extend"),
    "n": _flag(positive, "N", "answers to each prompt (default: 1)"),
    "seed": _flag(int, "N", "default: fresh draws"),
    "stop": _flag(str, "TEXT", "ends an answer; repeat it for more", action="append"),
    "stop_token_ids": _flag(_count, "ID", "more end tokens", nargs="+", action="extend"),
    "ignore_eos": _switch("go on past the model's end tokens"),
    "top_logprobs": _flag(_count, "N", "report the N most likely tokens at each position, up to 20"),
    "prompt_logprobs": _switch("report the log-probability of each token of the prompt"),
    "json_schema": _flag(str, "SCHEMA", "answers are JSON that it accepts; give its text or its file"),
    "regex": _flag(str, "PATTERN", "each whole answer matches it"),
}


def flag_of(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling options", "An entry of a prompts file may set its own.")
    for option, settings in _FLAGS.items():
        group.add_argument(flag_of(option), **settings)


def flag_options(flags: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, as keywords of `SamplingParams`."""
    options = {name: value for name in _FLAGS if (value := getattr(flags, name)) is not None}
    if "logit_bias" in options:
        options["logit_bias"] = dict(options["logit_bias"])
    if "json_schema" in options:
        options["json_schema"] = _read_schema(options["json_schema"])
    return options


def _read_schema(given: str) -> dict[str, Any]:
    is_text = given.lstrip().startswith("{")
    try:
        schema = parse_json(given if is_text else _read_file(given))
    except OSError as error:
        raise ValueError(
            f"--json-schema must be a JSON object or a file, got {given!r:.200}: {error.strerror}."
        ) from None
    except ValueError as error:
        raise ValueError(f"--json-schema{'' if is_text else f' {given}'} is not valid: {error}.") from None
    if not isinstance(schema, dict):
        raise ValueError(f"--json-schema {given} must hold a JSON object, got {type(schema).__name__}.")
    return schema


def _read_file(name: str) -> bytes:
    with Path(name).expanduser().open("rb") as file:
        if len(content := file.read(MAX_PROMPT_CHARACTERS + 1)) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"it is longer than the limit of {MAX_PROMPT_CHARACTERS:,} bytes")
    return content
