"""Where each request's draws come from. A job that resumes relies on these never changing."""

import hashlib
import numbers
import secrets

import numpy as np

from infiniops_jax.engine.devices import Devices
from infiniops_jax.llama.sampling_params import SamplingParams


class CallSeeds:
    """The seeds of one call's prompts. With `is_shared`, one `SamplingParams` serves all `count` of them."""

    def __init__(self, count: int, is_shared: bool, devices: Devices) -> None:
        self._count, self._is_shared, self._devices = count, is_shared, devices
        self._fresh: int | None = None

    def of(self, params: SamplingParams, index: int, sample: int) -> int:
        """64 bits for one of the `n` answers to prompt `index`."""
        text = self._text(params, index) + (f" sample {sample}" if sample else "")
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    def _text(self, params: SamplingParams, index: int) -> str:
        seed, pinned = params.seed, params._prompt_index
        if seed is None:
            if self._fresh is None:
                self._fresh = self._devices.from_process_0(np.array([secrets.randbits(64)], np.uint64))[0]
            return f"{self._fresh} {index}"
        if isinstance(seed, numbers.Integral):
            if pinned is not None:
                return f"{int(seed)} {pinned}"
            return f"{int(seed)} {index}" if self._is_shared else str(int(seed))
        if not self._is_shared:
            raise ValueError(
                f"In a list of SamplingParams, `seed` must be None or an integer, got {seed!r:.60}."
            )
        is_list = isinstance(seed, list | tuple | range) or (isinstance(seed, np.ndarray) and seed.ndim == 1)
        if not (is_list and len(seed) == self._count and isinstance(seed[index], numbers.Integral)):
            raise ValueError(
                f"`seed` must be None, an integer, or one for each of the {self._count} prompts, "
                f"got {seed!r:.60}."
            )
        return str(int(seed[index]))
