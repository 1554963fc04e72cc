"""How a request picks its tokens, and when it stops."""

import copy
import hashlib
import math
import numbers
import reprlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.request import GREEDY, Sampling
from infiniops_jax.llama.checks import require_count

_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The options of a request. `LLM`'s methods take each as a keyword too.

    Attributes:
        max_new_tokens: With `None`, a request runs to an end token, or to the end of the model's context
            or of the KV cache.
        temperature: 0 is greedy, and then `top_k`, `top_p` and `seed` change nothing.
        top_k: Draw among this many tokens. 0 is all of them.
        top_p: Then among the fewest whose probability reaches this.
        seed: One int a prompt, one int that is hashed with each prompt's index, or `None` for fresh
            draws. In a list of `SamplingParams`, an int is that prompt's own. A request's draws depend
            only on its seed and position.
        stop: Texts that end a request. Its `text` ends before them.
        ignore_eos: Go on past end tokens.
    """

    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: Any = None
    stop: Any = ()
    ignore_eos: bool = False
    _prompt_index: int | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        if self.max_new_tokens is not None:
            require_count("max_new_tokens", self.max_new_tokens, least=0)
        require_count("top_k", self.top_k, least=0)
        if not (_is_number(self.temperature) and 0 <= self.temperature < math.inf):
            raise ValueError(f"`temperature` must be a finite number of 0 or more, got {self.temperature!r}.")
        if not (_is_number(self.top_p) and 0 < self.top_p <= 1):
            raise ValueError(f"`top_p` must be above 0 and at most 1, got {self.top_p!r}.")
        stops = [self.stop] if self.stop and isinstance(self.stop, str) else self.stop or []
        if not (isinstance(stops, list | tuple | set) and all(isinstance(s, str) and s for s in stops)):
            raise ValueError(f"`stop` must be a text or a list of texts, none empty, got {self.stop!r}.")
        object.__setattr__(self, "stop", tuple(stops))

    def for_prompt(self, index: int) -> Self:
        """A copy whose int seed is hashed with `index`, in whatever call and place it is used.

        With it, a job that resumes gives each remaining prompt the draws that it had in the whole job.
        """
        require_count("index", index, least=0)
        pinned = copy.copy(self)
        object.__setattr__(pinned, "_prompt_index", int(index))
        return pinned


def params_of_each(
    count: int, given: Any, keywords: Mapping[str, Any], devices: Devices
) -> list[tuple[SamplingParams, Sampling]]:
    """For each of a call's prompts, from `sampling_params=` or from the keywords."""
    if given is not None and keywords:
        raise TypeError(f"Pass `sampling_params` or keywords, got both it and `{'`, `'.join(keywords)}`.")
    given = SamplingParams(**keywords) if given is None else given
    is_shared = isinstance(given, SamplingParams)
    each: Sequence[SamplingParams] = [given] * count if is_shared else given
    if not (isinstance(each, Sequence) and all(isinstance(own, SamplingParams) for own in each)):
        raise TypeError(
            f"`sampling_params` must be a SamplingParams or a list of them, got {reprlib.repr(given)}."
        )
    if len(each) != count:
        raise ValueError(
            f"`sampling_params` must have one entry for each of {count} prompts, got {len(each)}."
        )

    fresh_seed = 0
    if any(own.temperature and own.seed is None for own in each):
        fresh_seed = devices.from_process_0(np.array([secrets.randbits(64)], np.uint64))[0]

    def sampling(index: int, own: SamplingParams) -> Sampling:
        if own.seed is None:
            return _sampling(own, f"{fresh_seed} {index}")
        return _sampling(own, _seed_text(own, index, count) if is_shared else _own_seed_text(own))

    return [(own, sampling(index, own) if own.temperature else GREEDY) for index, own in enumerate(each)]


def _sampling(params: SamplingParams, seed: str) -> Sampling:
    # Clipped to what the device's types hold. The ends of those ranges mean the same.
    temperature = min(float(params.temperature), float(_FLOAT32.max))
    top_k, top_p = min(int(params.top_k), 2**31 - 1), max(float(params.top_p), float(_FLOAT32.tiny))
    return Sampling(_hash(seed), temperature, top_k, top_p)


def _seed_text(params: SamplingParams, index: int, count: int) -> str:
    if isinstance(seed := params.seed, numbers.Integral):
        return f"{int(seed)} {index if params._prompt_index is None else params._prompt_index}"
    is_list = isinstance(seed, list | tuple | range) or (isinstance(seed, np.ndarray) and seed.ndim == 1)
    if not (is_list and len(seed) == count and isinstance(seed[index], numbers.Integral)):
        raise ValueError(
            f"`seed` must be None, an integer, or one for each of the {count} prompts, got {seed!r:.60}."
        )
    return str(int(seed[index]))


def _own_seed_text(params: SamplingParams) -> str:
    if not isinstance(seed := params.seed, numbers.Integral):
        raise ValueError(f"In a list of SamplingParams, `seed` must be None or an integer, got {seed!r:.60}.")
    return str(int(seed)) if params._prompt_index is None else f"{int(seed)} {params._prompt_index}"


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and np.ndim(value) == 0
