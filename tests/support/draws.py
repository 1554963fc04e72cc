"""Hypothesis strategies that several property tests share. Each shrinks towards its first choice."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from hypothesis import strategies as st

from support import FLOATS
from support.fp8 import FP8

INT32 = np.iinfo(np.int32)


@lru_cache(maxsize=None, typed=True)  # Making a strategy costs more than drawing from it.
def one_of(*values):
    return st.sampled_from(values)


def near(*edges):
    """An edge, or one to either side of it."""
    return one_of(*sorted({edge + step for edge in edges for step in (-1, 0, 1)}))


SEEDS = st.integers(0, 2**16)
DTYPES = one_of(*FLOATS)
FP8_OR_NOT = one_of(None, None, None, *FP8)
SCALES = one_of("absent", "per head", "scalar", "per head", "one", "float")
LAYERS = one_of(None, None, 0, 1, 2)
PAGE_SIZES = one_of(16, 1, 64, 256) | st.integers(1, 70)
LEADING_AXES = one_of((1,), (), (3,), (2, 5), (2, 1, 3), (37,), (0,))
# Whole 16-byte packets, anything short, and the edges of a warp's and a block's part of a row.
WIDTHS = st.integers(1, 80).map(lambda packets: 8 * packets) | st.integers(1, 70) | near(256, 4096, 8200)


def normal(rng, dtype, *shape):
    return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype)


@dataclass(frozen=True)
class Damage:
    """One entry of an index operand, set to a value that may or may not be valid."""

    operand: int
    place: int
    anchor: int | None  # Picks a limit of the operand or of int32, to which `step` is added.
    step: int


DAMAGES = st.lists(
    st.builds(Damage, st.integers(0, 11), st.integers(0, 999), st.integers(0, 23), one_of(0, -1, 1, -2, 2))
    | st.builds(
        Damage, st.integers(0, 11), st.integers(0, 999), st.none(), st.integers(INT32.min, INT32.max)
    ),
    min_size=1,
    max_size=4,
)


def damaged(arguments, damages, **limits):
    """`limits` names the index operands, each with the values at which its meaning changes."""
    arguments = dict(arguments)
    names = [name for name in limits if getattr(arguments.get(name), "size", 0)]
    for damage in damages if names else ():
        name = names[damage.operand % len(names)]
        array = arguments[name] = np.array(arguments[name], np.int32)
        # Junk is already wild, so entries that are valid now go first.
        valid = np.flatnonzero((array >= 0) & (array <= max(limits[name])))
        place = valid[damage.place % len(valid)] if len(valid) else damage.place % array.size
        # Times a page size or a row's width, 2**28 wraps round to 0 in 32 bits.
        anchors = [*limits[name], -1, int(array.flat[place]), *limits[name], INT32.max, INT32.min, 2**28]
        start = 0 if damage.anchor is None else anchors[damage.anchor % len(anchors)]
        array.flat[place] = np.clip(start + damage.step, INT32.min, INT32.max)
    return arguments
