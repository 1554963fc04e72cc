"""The sampler's tables on the device. Each has room for every row of a step, but only some rows use one."""

from collections.abc import Sequence
from functools import cached_property, partial

import jax
import numpy as np

from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.kv_cache import zeros_program
from infiniops_jax.engine.request import Grammar
from infiniops_jax.engine.shapes import bucket
from infiniops_jax.engine.waiting import Progress


class _RowTable:
    """An int32 matrix, which is allocated at its first use.

    Attributes:
        type: Its shape, dtype and sharding.
    """

    def __init__(self, rows: int, width: int, block_sizes: Sequence[int], devices: Devices) -> None:
        """A write has one of `block_sizes` rows. Each compiles once."""
        self.type = jax.ShapeDtypeStruct((rows, width), np.int32, sharding=devices.sharding())
        self._block_sizes, self._devices = block_sizes, devices
        self._writers: dict[int, jax.stages.Compiled] = {}

    @cached_property
    def table(self) -> jax.Array:
        return zeros_program(self.type.shape, np.int32, self._devices)()

    def free(self) -> None:
        vars(self).pop("table", None)

    def warm_up(self) -> None:
        zeros_program(self.type.shape, np.int32, self._devices)
        for rows in self._block_sizes:
            self._writer(rows)

    def _new_block(self, least_rows: int, first_row: int) -> tuple[np.ndarray, np.ndarray]:
        """Zeros for those rows, and the array for `_write`, which has their place too: one transfer."""
        rows = next(size for size in self._block_sizes if size >= least_rows)
        packed = np.zeros(rows * self.type.shape[1] + 1, np.int32)
        packed[-1] = first_row
        return packed[:-1].reshape(rows, -1), packed

    def _write(self, packed: np.ndarray) -> None:
        writer = self._writer((len(packed) - 1) // self.type.shape[1])
        self.table = writer(self.table, self._devices.replicate(packed))

    def _writer(self, rows: int) -> jax.stages.Compiled:
        if rows not in self._writers:
            jit = partial(jax.jit, out_shardings=self.type.sharding, donate_argnums=0)
            packed = self.type.update(shape=(rows * self.type.shape[1] + 1,))
            self._writers[rows] = jit(_with_block).lower(self.type, packed).compile()
        return self._writers[rows]


def _with_block(table: jax.Array, packed: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(table, packed[:-1].reshape(-1, table.shape[1]), packed[-1], 0)


class TokenCounts(_RowTable):
    """How often each token has come in the requests that have penalties. The sampler adds each new one."""

    def __init__(self, max_rows: int, vocabulary: int, devices: Devices) -> None:
        super().__init__(max_rows, vocabulary, [1], devices)
        self._rows: dict[Progress, int] = {}

    def free(self) -> None:
        super().free()
        self._rows = {}

    def rows_of(self, users: Sequence[Progress]) -> list[int]:
        """These keep their rows, and all others lose theirs.

        A request that has none has just started, or started again, and then the host has all its tokens.
        """
        rows = self._rows = {user: self._rows[user] for user in users if user in self._rows}
        if arrivals := [user for user in users if user not in rows]:
            free = sorted(set(range(self.type.shape[0])) - set(rows.values()))
            for user, row in zip(arrivals, free, strict=False):
                ((counts,), packed), tokens = self._new_block(1, row), np.array(user.request.tokens, np.int32)
                counts[tokens[: user.request.prompt_length]] = 1
                np.add.at(counts, tokens[user.request.prompt_length :], 2)
                self._write(packed)
                rows[user] = row
        return [rows[user] for user in users]


class GrammarMasks(_RowTable):
    """The tokens that each grammar of a step allows."""

    def __init__(self, max_rows: int, vocabulary: int, devices: Devices) -> None:
        sizes = sorted({min(bucket(rows, factor=4), max_rows) for rows in range(1, max_rows + 1)})
        super().__init__(max_rows, -(-vocabulary // 32), sizes, devices)

    def fill(self, grammars: Sequence[Grammar]) -> None:
        """The first rows. The model's step has been launched, so the device works meanwhile."""
        masks, packed = self._new_block(len(grammars), 0)
        for grammar, words in zip(grammars, masks, strict=False):
            grammar.fill_mask(words)
        self._write(packed)
