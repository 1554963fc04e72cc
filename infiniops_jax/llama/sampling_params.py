"""How a request picks its tokens, what it reports, and when it stops."""

import copy
import json
import math
import numbers
import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from infiniops_jax.engine.request import MAX_TOP_LOGPROBS
from infiniops_jax.llama.checks import require_count

_VLLM_NAMES = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens", "logprobs": "top_logprobs"}
_RANGES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "temperature": ("a finite number of 0 or more", lambda value: 0 <= value < math.inf),
    "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("a finite number above 0", lambda value: 0 < value < math.inf),
    "presence_penalty": ("from -2 to 2", lambda value: -2 <= value <= 2),
    "frequency_penalty": ("from -2 to 2", lambda value: -2 <= value <= 2),
}
# The fields that a checkpoint may give defaults for, each with the value that turns it off.
OFF: Mapping[str, Any] = {
    "temperature": 0.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The options of a request. `LLM`'s methods take each as a keyword too.

    `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty` are `None` by default, which takes the
    value in the model's `generation_config.json`. The first four do so only if it has `do_sample`.
    Otherwise decoding is greedy, and the filters are off. `LLM.sampling_defaults` shows the values.

    Attributes:
        max_new_tokens: With `None`, a request runs to an end token, or to the end of the model's context
            or of the KV cache.
        min_new_tokens: Until it has this many, no end token is drawn and no stop string counts.
        temperature: 0 is greedy, and then `min_p`, `top_k`, `top_p` and `seed` change nothing.
        min_p: Draw among the tokens that are at least this fraction as likely as the best.
        top_k: Then among this many tokens. 0 and -1 are all of them.
        top_p: Then among the fewest whose probability reaches this.
        repetition_penalty: Divides the positive logits, and multiplies the others, of the tokens that
            are in the prompt or the answer so far.
        presence_penalty: Is subtracted from the logit of each token that is in the answer so far.
        frequency_penalty: The same, once for each time that the token is there.
        logit_bias: What to add to the logits, by token id. `-inf` rules a token out.
        n: How many answers to give. They share the prompt's prefill.
        seed: One int a prompt, one int that is hashed with each prompt's index, or `None` for fresh
            draws. In a list of `SamplingParams`, an int is that prompt's own. A request's draws depend
            only on its seed, its position and which of the `n` answers it is.
        stop: Texts that end a request. Its `text` ends before them.
        stop_token_ids: More end tokens. They count even with `ignore_eos`.
        ignore_eos: Go on past the model's end tokens.
        top_logprobs: How many of the most likely tokens to report at each position, up to 20.
        prompt_logprobs: Report the log-probability of each token of the prompt.
        json_schema: The answer is JSON that this schema accepts. It is a dict, or its JSON text.
        regex: The whole answer matches this regular expression.
    """

    max_new_tokens: int | None = None
    min_new_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    n: int = 1
    seed: Any = None
    stop: Any = ()
    stop_token_ids: Any = ()
    ignore_eos: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    json_schema: Mapping[str, Any] | str | None = field(default=None, hash=False)
    regex: str | None = None
    _prompt_index: int | None = field(default=None, init=False, repr=False)

    def __new__(cls, **options: Any) -> Self:
        for theirs, ours in _VLLM_NAMES.items():
            if theirs in options:
                raise TypeError(f"There is no option `{theirs}`. It is called `{ours}` here.")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_grammar()
        if not isinstance(self.prompt_logprobs, bool | np.bool_):
            raise ValueError(
                f"`prompt_logprobs` must be True or False, got {self.prompt_logprobs!r:.60}. "
                "`top_logprobs` says how many other tokens to report."
            )
        stops = [self.stop] if self.stop and isinstance(self.stop, str) else self.stop or []
        if not (isinstance(stops, list | tuple | set) and all(isinstance(s, str) and s for s in stops)):
            raise ValueError(f"`stop` must be a text or a list of texts, none empty, got {self.stop!r}.")
        object.__setattr__(self, "stop", tuple(stops))
        object.__setattr__(self, "stop_token_ids", _checked_stop_tokens(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))

    def for_prompt(self, index: int) -> Self:
        """A copy whose int seed is hashed with `index`, in whatever call and place it is used.

        With it, a job that resumes gives each remaining prompt the draws that it had in the whole job.
        """
        require_count("index", index, least=0)
        pinned = copy.copy(self)
        object.__setattr__(pinned, "_prompt_index", int(index))
        return pinned

    def _check_numbers(self) -> None:
        require_count("min_new_tokens", self.min_new_tokens, least=0)
        if self.max_new_tokens is not None:
            require_count("max_new_tokens", self.max_new_tokens, least=0)
            if self.min_new_tokens > self.max_new_tokens:
                raise ValueError(
                    f"`min_new_tokens` must be at most `max_new_tokens`, which is {self.max_new_tokens}, "
                    f"got {self.min_new_tokens}."
                )
        if self.top_k is not None:
            require_count("top_k", self.top_k, least=-1)
        require_count("n", self.n, least=1)
        require_count("top_logprobs", self.top_logprobs, least=0)
        if self.top_logprobs > MAX_TOP_LOGPROBS:
            raise ValueError(f"`top_logprobs` must be at most {MAX_TOP_LOGPROBS}, got {self.top_logprobs}.")
        for name, (expected, is_valid) in _RANGES.items():
            value = getattr(self, name)
            if not ((value is None and name in OFF) or (_is_number(value) and is_valid(value))):
                raise ValueError(f"`{name}` must be {expected}, got {value!r}.")

    def _check_grammar(self) -> None:
        if self.json_schema is None and self.regex is None:
            return
        if self.json_schema is not None and self.regex is not None:
            raise ValueError("Pass `json_schema` or `regex`, got both.")
        if not isinstance(self.regex, str | None):
            raise ValueError(f"`regex` must be a text, got {reprlib.repr(self.regex)}.")
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", _checked_schema(self.json_schema))
        for name in ("ignore_eos", "min_new_tokens"):
            if getattr(self, name):
                raise ValueError(
                    f"`{name}` cannot go with `json_schema` or `regex`, which decide where the answer ends."
                )


def _checked_stop_tokens(given: Any) -> tuple[int, ...]:
    tokens: list[Any] = list(given) if isinstance(given, Iterable) else [] if given is None else [None]
    if not all(map(_is_token, tokens)):
        raise ValueError(f"`stop_token_ids` must be a list of token ids, got {reprlib.repr(given)}.")
    return tuple(map(int, tokens))


def _checked_bias(given: Any) -> dict[int, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or not all(
        _is_token(token) and _is_number(bias) and bias < math.inf for token, bias in given.items()
    ):
        raise ValueError(
            f"`logit_bias` must be a dict from token ids to numbers below inf, got {reprlib.repr(given)}."
        )
    return {int(token): float(bias) for token, bias in given.items()}


def _checked_schema(given: Any) -> dict[str, Any]:
    """A copy, which later changes to the caller's do not reach."""
    try:
        text = given if isinstance(given, str) else json.dumps(given, allow_nan=False)
        if isinstance(schema := json.loads(text), dict):
            return schema
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"`json_schema` is not JSON: {error}.") from None
    raise ValueError(f"`json_schema` must be a dict or the text of a JSON object, got {reprlib.repr(given)}.")


def _is_token(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 0


def _is_number(value: Any) -> bool:
    return type(value) is float or (hasattr(value, "__float__") and np.ndim(value) == 0)
