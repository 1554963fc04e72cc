"""The options of a call, checked."""

import hashlib
import math
import numbers
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.request import GREEDY, Sampling
from infiniops_jax.models.weights import DTYPES

# What `dtype` takes, vLLM's other names included, and what each means.
DTYPE_NAMES = {name: name for name in ("auto", *DTYPES)} | {"half": "float16", "float": "float32"}
_FLOAT32 = np.finfo(np.float32)


@dataclass(kw_only=True)
class Options:
    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: Any = None
    stop: Any = ()
    ignore_eos: bool = False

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
        self.stop = tuple(stops)


def samplings(options: Sequence[Options], devices: Devices) -> list[Sampling]:
    """How each prompt of a call is sampled. `options` has an entry for each."""
    fresh_seed = 0
    if any(own.temperature and own.seed is None for own in options):
        fresh_seed = devices.from_process_0(np.array([secrets.randbits(64)], np.uint64))[0]
    return [
        _sampling(own, _seed_text(fresh_seed if own.seed is None else own.seed, index, len(options)))
        if own.temperature
        else GREEDY
        for index, own in enumerate(options)
    ]


def _sampling(options: Options, seed: str) -> Sampling:
    # Clipped to what the device's types hold. The ends of those ranges mean the same.
    temperature = min(float(options.temperature), float(_FLOAT32.max))
    top_k, top_p = min(int(options.top_k), 2**31 - 1), max(float(options.top_p), float(_FLOAT32.tiny))
    return Sampling(_hash(seed), temperature, top_k, top_p)


def _seed_text(seed: Any, index: int, count: int) -> str:
    if isinstance(seed, numbers.Integral):
        return f"{int(seed)} {index}"
    is_list = isinstance(seed, list | tuple | range) or (isinstance(seed, np.ndarray) and seed.ndim == 1)
    if not (is_list and len(seed) == count and isinstance(seed[index], numbers.Integral)):
        raise ValueError(
            f"`seed` must be None, an integer, or one for each of the {count} prompts, got {seed!r:.60}."
        )
    return str(int(seed[index]))


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and np.ndim(value) == 0


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(choices)}, got {value!r}.")


def require_count(name: str, value: Any, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be an integer of {least} or more, got {value!r}.")
