"""`speculative_config`, checked. Its keys are vLLM's, and `adaptive`."""

import difflib
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NoReturn, Self

from infiniops_jax.models.quantized_modules import QUANTIZATIONS

METHODS = "ngram", "draft_model", "eagle", "eagle3"
MAX_SPECULATIVE_TOKENS, MAX_LOOKUP = 31, 32
_NGRAM_MODELS = "ngram", "[ngram]"
_LOOKUP_KEYS = "prompt_lookup_min", "prompt_lookup_max"

# vLLM's keys that tune its own engine. No value of them can change an answer.
_IGNORED = (
    *("attention_backend", "code_revision", "disable_padded_drafter_batch", "enforce_eager"),
    *("kv_cache_dtype", "max_model_len", "moe_backend", "num_speculative_tokens_per_batch_size"),
    *("suffix_decoding_max_cached_requests", "suffix_decoding_max_spec_factor"),
    *("suffix_decoding_max_tree_depth", "suffix_decoding_min_token_prob", "use_local_argmax_reduction"),
)
# vLLM's keys that are accepted only with these values, and the reason.
_LIMITED: dict[str, tuple[tuple[Any, ...], str]] = {
    "draft_sample_method": (("greedy", "probabilistic"), "those are vLLM's"),
    "rejection_sample_method": (("standard", "block"), "speculation never changes an answer"),
    "synthetic_acceptance_length": ((), "speculation never changes an answer"),
    "synthetic_acceptance_rates": ((), "speculation never changes an answer"),
    "parallel_drafting": ((False,), "tokens are drafted one at a time"),
    "use_heterogeneous_vocab": ((False,), "a draft needs the target's tokenizer"),
    "draft_load_config": ((), "the draft is loaded with the target's `load_format`"),
    "tensor_parallel_size": ((), "the key for a draft is `draft_tensor_parallel_size`"),
}


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """How tokens are drafted. `of` makes one from a mapping.

    Attributes:
        method: One of `METHODS`. With `None`, the draft's checkpoint decides.
        model: The draft's name on the hub, or its folder. `None` for `"ngram"`.
        revision: A branch, tag or commit of a draft on the hub.
        quantization: `"fp8"` or `"int4"` quantises the draft's layers as they load.
        num_speculative_tokens: The most tokens that a step drafts for a request.
        prompt_lookup_min: The fewest last tokens that `"ngram"` looks for earlier in the sequence.
        prompt_lookup_max: The most.
        draft_tensor_parallel_size: 1 or the target's. With `None`, the target's if the draft allows it.
        adaptive: Whether the engine drafts fewer tokens when drafting would lose.
    """

    method: str | None = None
    model: str | os.PathLike[str] | None = None
    revision: str | None = None
    quantization: str | None = None
    num_speculative_tokens: int = 3
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 4
    draft_tensor_parallel_size: int | None = None
    adaptive: bool = True

    @classmethod
    def of(cls, mapping: Mapping[str, Any]) -> Self:
        """A key whose value is `None` counts as absent."""
        if not isinstance(mapping, Mapping):
            raise TypeError(
                f"`speculative_config` must be a dict such as {{'method': 'ngram'}}, got {mapping!r:.200}."
            )
        own = [field.name for field in fields(cls)]
        for key, value in mapping.items():
            if key not in own:
                _check_other_key(key, value, own)
        given = {key: value for key, value in mapping.items() if key in own and value is not None}

        if given.get("method", METHODS[0]) not in METHODS:
            _refuse("method", f"one of {', '.join(METHODS)}", given["method"])
        if "method" not in given and given.get("model") in _NGRAM_MODELS:
            given["method"] = "ngram"
        limits = dict.fromkeys(_LOOKUP_KEYS, MAX_LOOKUP)
        limits |= {"num_speculative_tokens": MAX_SPECULATIVE_TOKENS, "draft_tensor_parallel_size": 0}
        given |= {key: _count(key, given[key], most) for key, most in limits.items() if key in given}
        if not isinstance(given.get("adaptive", True), bool):
            _refuse("adaptive", "true or false", given["adaptive"])
        return cls(**(_for_ngram(given) if given.get("method") == "ngram" else _for_a_checkpoint(given)))


def _for_ngram(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("model") in _NGRAM_MODELS:
        del given["model"]
    for key in ("model", "revision", "quantization"):
        if key in given:
            _refuse(key, "absent with the method 'ngram', which needs no draft", given[key])
    if not (lengths := [given[key] for key in _LOOKUP_KEYS if key in given]):
        return given
    least, most = lengths[0], lengths[-1]  # As in vLLM, either one alone sets both.
    if least > most:
        _refuse("prompt_lookup_min", f"at most `prompt_lookup_max`, which is {most}", least)
    return given | {"prompt_lookup_min": least, "prompt_lookup_max": most}


def _for_a_checkpoint(given: dict[str, Any]) -> dict[str, Any]:
    model = given.get("model")
    if not (isinstance(model, str | os.PathLike) and os.fspath(model)) or model in _NGRAM_MODELS:
        _refuse("model", "a draft's name on the hub or its folder, unless `method` is 'ngram'", model)
    for key in _LOOKUP_KEYS:
        if key in given:
            _refuse(key, "absent unless `method` is 'ngram'", given[key])
    if "revision" in given and not (isinstance(given["revision"], str) and given["revision"]):
        _refuse("revision", "the name of a branch, a tag or a commit", given["revision"])
    if given.get("quantization", QUANTIZATIONS[0]) not in QUANTIZATIONS:
        expected = f"one of {', '.join(QUANTIZATIONS)}, or absent for a draft that is stored quantised"
        _refuse("quantization", expected, given["quantization"])
    return given


def _check_other_key(key: Any, value: Any, own: list[str]) -> None:
    if key in _LIMITED:
        allowed, reason = _LIMITED[key]
        if value is not None and value not in allowed:
            _refuse(key, f"{' or '.join(map(repr, allowed)) or 'absent'}, because {reason}", value)
    elif key not in _IGNORED:
        similar = difflib.get_close_matches(str(key), own, n=1)
        raise ValueError(
            f"`speculative_config` has no key {key!r:.200}. "
            + (f"Did you mean {similar[0]!r}?" if similar else f"Its keys are {', '.join(own)}.")
        )


def _count(key: str, value: Any, most: int) -> int:
    """A `most` of 0 is no limit."""
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_integer and 1 <= value <= (most or value)):
        _refuse(key, f"an integer from 1 to {most}" if most else "a positive integer", value)
    return int(value)


def _refuse(key: str, expected: str, value: Any) -> NoReturn:
    raise ValueError(f"In `speculative_config`, `{key}` must be {expected}, got {value!r:.200}.")
