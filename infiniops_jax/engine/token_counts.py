"""How often each token has come in the requests that have penalties. The counts stay on the device."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.kv_cache import replicated_zeros
from infiniops_jax.engine.request import Request
from infiniops_jax.engine.shapes import bucket
from infiniops_jax.engine.waiting import Progress

_GROWTH = 8  # Each size of the table compiles the sampler again.


class TokenCounts:
    """A table with a row, or slot, for each running request that has penalties.

    Attributes:
        table: `[slots, vocabulary]`, or `None` until a request needs it. The sampler adds each new token.
    """

    def __init__(self, vocabulary: int, max_rows: int, devices: Devices) -> None:
        self._vocabulary, self._max_rows, self._devices = vocabulary, max_rows, devices
        jit = partial(jax.jit, out_shardings=devices.sharding())
        self._write = jit(_with_row, donate_argnums=0)
        self._grow = jit(_with_slots, static_argnums=1)
        self.free()

    def free(self) -> None:
        self.table: jax.Array | None = None
        self._slots: dict[Progress, int] = {}

    def slots_of(self, rows: Sequence[Progress]) -> dict[Progress, int]:
        """These keep their slots, and all others lose theirs.

        A request that has none has just started, or started again, and then the host has all its tokens.
        """
        slots = self._slots = {row: self._slots[row] for row in rows if row in self._slots}
        size = min(bucket(len(rows), _GROWTH, _GROWTH), self._max_rows)
        if self.table is None:
            self.table = replicated_zeros((size, self._vocabulary), np.int32, self._devices)
        elif len(self.table) < size:
            self.table = self._grow(self.table, size)
        if arrivals := [row for row in rows if row not in slots]:
            free = sorted(set(range(size)) - set(slots.values()))
            for row, slot in zip(arrivals, free, strict=False):
                slots[row] = slot
                self.table = self._write(self.table, self._devices.replicate(self._row(row.request, slot)))
        return slots

    def _row(self, request: Request, slot: int) -> np.ndarray:
        """Its counts so far, and then the slot, for one transfer."""
        row, tokens = np.zeros(self._vocabulary + 1, np.int32), np.array(request.tokens, np.int32)
        row[tokens[: request.prompt_length]] = 1
        np.add.at(row, tokens[request.prompt_length :], 2)
        row[-1] = slot
        return row


def _with_row(table: jax.Array, row: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(table, row[:-1], row[-1], 0)


def _with_slots(table: jax.Array, slots: int) -> jax.Array:
    return jnp.pad(table, [(0, slots - len(table)), (0, 0)])
