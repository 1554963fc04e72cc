"""A cache as a plain list of slots, and what a call must leave in it."""

import math

import numpy as np

from support.fp8 import as_read, as_stored

NOWHERE = -1


def paged_slots(table_row, keys, pages, page_size):
    """The slot of each of the first `keys` keys."""
    entry, offset = np.divmod(np.arange(keys), page_size)
    page = table_row[entry].astype(np.int64)
    return np.where((page >= 0) & (page < pages), page * page_size + offset, NOWHERE)


class ExpectedCache:
    """One of K and V. `writes` counts the tokens stored in each slot of the chosen layer."""

    def __init__(self, cache, layer, scale):
        self.whole, self.scale = cache.copy(), scale
        self.has_layer = layer is None or 0 <= layer < len(cache)
        shape = cache.shape if layer is None else cache.shape[1:]
        self._slot_shape = math.prod(shape[:-2]), *shape[-2:]
        self._layer = None if layer is None else int(layer)
        self.writes = np.zeros(self._slot_shape[0], int)

    def _slots(self, whole):
        return (whole if self._layer is None else whole[self._layer]).reshape(self._slot_shape)

    def store(self, slots, tokens):
        if self.has_layer:
            kept = (slots >= 0) & (slots < len(self.writes))
            self._slots(self.whole)[slots[kept]] = as_stored(tokens[kept], self.whole.dtype, self.scale)
            np.add.at(self.writes, slots[kept], 1)

    def read(self, slots):
        """In float64, with NaN for a key that is nowhere."""
        values, found = np.full((len(slots), *self._slot_shape[1:]), np.nan), slots != NOWHERE
        values[found] = as_read(self._slots(self.whole)[slots[found]], self.scale)
        return values

    def check(self, actual):
        """Bit for bit, but that any NaN will do for another: XLA may change one that it only moves."""
        assert (actual.dtype, actual.shape) == (self.whole.dtype, self.whole.shape)
        bits = f"u{actual.dtype.itemsize}"
        wrong = np.ascontiguousarray(actual.view(bits) != self.whole.view(bits))
        with np.errstate(invalid="ignore"):
            wrong[wrong] = ~(np.isnan(actual[wrong]) & np.isnan(self.whole[wrong]))
        if self.has_layer:  # A slot that was written twice may hold anything.
            self._slots(wrong)[self.writes > 1] = False
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"cache{list(at)} is {actual[at]}, not {self.whole[at]}. {wrong.sum()} values are wrong"
            )
