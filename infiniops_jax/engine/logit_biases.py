"""What a step's rows add to single logits. `min_new_tokens` is a bias on the end tokens that runs out."""

from collections.abc import Sequence
from itertools import accumulate

import jax
import numpy as np

from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.request import Extras, Request
from infiniops_jax.engine.shapes import bucket
from infiniops_jax.ops.pick_tokens import BIAS, as_words

_GROWTH = 16  # Each size compiles the sampler again.
_NEVER = np.iinfo(np.int32).max
_HUGE = 1e37  # A larger bias could make a logit infinite.


class LogitBiases:
    """One list on the device, for all rows together.

    Attributes:
        array: The words of the `BIAS` records that were last sent, with padding.
        first_records: The first `LEAST` of them.
    """

    LEAST = 4096

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self.array: jax.Array
        self.first_records: jax.Array
        self.free()

    def free(self) -> None:
        self._sent: dict[Request, np.ndarray] | None = None

    def send(self, requests: Sequence[Request], lengths: Sequence[int]) -> tuple[list[int], list[int]]:
        """Gives each request's first record, and how many it has."""
        before = self._sent or {}
        records = {
            request: before[request] if request in before else _records_of(request, extras)
            for request, length in zip(requests, lengths, strict=False)
            if (extras := request.extras)
            and (extras.logit_bias or length < request.prompt_length + extras.min_new_tokens)
        }
        counts = [len(records.get(request, ())) for request in requests]
        *firsts, total = accumulate(counts, initial=0)
        if self._sent is None or list(records) != list(before):
            padding = np.zeros(bucket(total, self.LEAST, _GROWTH) - total, BIAS)
            words = np.concatenate([*map(as_words, [*records.values(), padding])])
            self.array = self.first_records = self._devices.replicate(words)
            if len(words) > self.LEAST:
                self.first_records = self._devices.replicate(words[: self.LEAST])
        self._sent = records
        return firsts, counts


def _records_of(request: Request, extras: Extras) -> np.ndarray:
    records = [
        (token, bias if bias == -np.inf else min(max(bias, -_HUGE), _HUGE), _NEVER)
        for token, bias in extras.logit_bias
    ]
    if extras.min_new_tokens:
        end = min(request.prompt_length + extras.min_new_tokens - 1, _NEVER)
        records += [(token, -np.inf, end) for token in request.end_tokens if 0 <= token < _NEVER]
    return np.array(sorted(records), BIAS)
