"""The fields that completions and chats have in common."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from infiniops_jax.llama import SamplingParams
from infiniops_jax.server import limits
from infiniops_jax.server.encoding import to_json
from infiniops_jax.server.errors import ApiError, bad_field
from infiniops_jax.server.fields import Fields

# These change no answer.
IGNORED = (
    *("metadata", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("request_id", "safety_identifier", "service_tier", "store", "user"),
)
# Features that we lack, each with the value that turns it off. Clients send those as defaults.
FIXED: dict[str, Any] = {
    "bad_words": [],
    "best_of": 1,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "priority": 0,
    "skip_special_tokens": True,
    "use_beam_search": False,
}
# `SamplingParams` has the same names, and checks the values.
_SAME_NAMES = {
    "frequency_penalty": float,
    "ignore_eos": bool,
    "min_p": float,
    "presence_penalty": float,
    "repetition_penalty": float,
    "seed": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
}


class Streaming(NamedTuple):
    ends_with_usage: bool


def read_streaming(fields: Fields) -> Streaming | None:
    options = fields.section("stream_options")
    ends_with_usage = options.take("include_usage", bool, default=False)
    options.finish(ignored=["include_obfuscation"], fixed={"continuous_usage_stats": False})
    return Streaming(ends_with_usage) if fields.take("stream", bool) else None


class Options:
    """Gathers the keywords of `SamplingParams`, and remembers the field that each one came from."""

    def __init__(self, fields: Fields) -> None:
        self._values: dict[str, Any] = {}
        self._field_of: dict[str, str] = {}
        for name, kind in _SAME_NAMES.items():
            self.set(name, fields.take(name, kind))
        self.set("n", fields.count("n", 1, limits.MAX_SAMPLES))
        self.set("min_new_tokens", fields.count("min_tokens", 0), "min_tokens")
        self.set("stop", _read_stops(fields))
        self.set("stop_token_ids", _read_stop_tokens(fields))
        self.set("logit_bias", _read_bias(fields))
        self._read_format(fields.section("response_format"))
        structured = fields.section("structured_outputs")
        self.constrain("json_schema", structured.take("json", dict, str), "structured_outputs.json")
        self.constrain("regex", structured.take("regex", str), "structured_outputs.regex")
        structured.finish()

    @property
    def grammar_field(self) -> str | None:
        """The field that gave a schema or a regular expression, if one did."""
        return self._field_of.get("json_schema") or self._field_of.get("regex")

    def set(self, keyword: str, value: Any, field: str | None = None) -> None:
        if value is not None:
            self._values[keyword], self._field_of[keyword] = value, field or keyword

    def constrain(self, keyword: str, grammar: Any, field: str) -> None:
        if grammar is None:
            return
        if self.grammar_field:
            raise bad_field(field, f"cannot be combined with `{self.grammar_field}`")
        size = len(grammar if isinstance(grammar, str) else to_json(grammar))
        if size > (most := limits.MAX_SCHEMA_CHARACTERS):
            raise bad_field(field, f"has {size:,} characters, and the limit is {most:,}")
        self.set(keyword, grammar, field)

    def params(self) -> SamplingParams:
        try:
            return SamplingParams(**self._values)
        except ValueError as error:
            raise self.as_api_error(error) from None

    def as_api_error(self, error: Exception) -> ApiError:
        """An error of `LLM`'s, with the request's names for the options."""
        named = [name for name in re.findall(r"`(\w+)`", str(error)) if name in self._field_of]
        message = re.sub(r"`(\w+)`", lambda name: f"`{self._field_of.get(name[1], name[1])}`", str(error))
        return ApiError(400, message[:1000], self._field_of[named[0]] if named else None, "invalid_value")

    def _read_format(self, given: Fields) -> None:
        if given.is_empty:
            return
        match given.choice("type", "text", "json_object", "json_schema"):
            case "json_object":
                self.constrain("json_schema", {"type": "object"}, "response_format")
            case "json_schema":
                described = given.section("json_schema")
                self.constrain("json_schema", described.require("schema", dict), "response_format")
                described.finish(ignored=["name", "description", "strict"])
        given.finish()


def _read_stops(fields: Fields) -> list[str] | None:
    given = fields.take("stop", str, list)
    stops = [given] if isinstance(given, str) else given or []
    if len(stops) > limits.MAX_STOPS:
        fields.refuse("stop", f"has {len(stops):,} strings, and the limit is {limits.MAX_STOPS}")
    for stop in stops:
        if not (isinstance(stop, str) and len(stop) <= limits.MAX_STOP_CHARACTERS):
            most = limits.MAX_STOP_CHARACTERS
            fields.refuse("stop", f"takes strings of at most {most} characters, got {reprlib.repr(stop)}")
    return stops if given else None


def _read_stop_tokens(fields: Fields) -> list[Any] | None:
    given = fields.take("stop_token_ids", list, default=[])
    if len(given) > limits.MAX_STOP_TOKENS:
        fields.refuse("stop_token_ids", f"has {len(given):,} ids, and the limit is {limits.MAX_STOP_TOKENS}")
    return given or None


def _read_bias(fields: Fields) -> Mapping[int, float] | None:
    given = fields.take("logit_bias", dict, default={})
    if len(given) > limits.MAX_BIASES:
        fields.refuse("logit_bias", f"has {len(given):,} ids, and the limit is {limits.MAX_BIASES:,}")
    for token, bias in given.items():
        if not (re.fullmatch("[0-9]{1,10}", token) and type(bias) in (int, float) and abs(bias) <= 100):
            got = reprlib.repr({token: bias})
            fields.refuse("logit_bias", f"must map token ids to numbers from -100 to 100, got {got}")
    return {int(token): bias for token, bias in given.items()} or None
