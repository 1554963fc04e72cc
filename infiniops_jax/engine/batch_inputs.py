"""Lays a planned step out in the arrays that the device is sent."""

import operator
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from infiniops_jax.engine.request import GREEDY
from infiniops_jax.engine.scheduler import Step
from infiniops_jax.engine.shapes import StepKind, StepShape
from infiniops_jax.engine.waiting import Progress


class SamplingInputs(NamedTuple):
    """The sampling parameters of each row."""

    seeds: Any  # [rows, 2], uint32.
    temperature: Any
    top_k: Any
    top_p: Any


class DecodeInputs(NamedTuple):
    """The inputs of a step that has one token a row."""

    tokens: Any  # `~row` stands for that row's token from the step before.
    lengths: Any  # Of the cached tokens. -1 for a row that is padding.
    block_table: Any
    sampling: SamplingInputs | None  # None if every row is greedy.


class PrefillInputs(NamedTuple):
    """The inputs of any other step, with `tokens` and `sampling` as above.

    The device works out each token's position and slot. NumPy would take 0.2 ms over that, while a GPU waits.
    """

    tokens: Any  # The rows' chunks, end to end.
    query_bounds: Any  # The running totals of the chunks' lengths, from 0.
    key_bounds: Any  # The same for the rows' lengths, with their chunks.
    block_table: Any
    sampling: SamplingInputs | None


BatchInputs = DecodeInputs | PrefillInputs
_Inputs = TypeVar("_Inputs", bound=tuple)


def lay_out(step: Step) -> BatchInputs:
    padded_rows, padded_tokens, _ = step.shape
    table, tokens = block_table(step.rows, step.shape), array("i")
    for row, start, end, before in zip(step.rows, step.starts, step.ends, step.indices_before, strict=True):
        if start < len(known := row.request.tokens):
            tokens += known[start:end]
        else:
            tokens.append(~before)
    sampling = sampling_inputs(step)
    if not padded_tokens:
        lengths = padded(step.starts, padded_rows, -1)
        return DecodeInputs(padded(tokens, padded_rows), lengths, table, sampling)
    query_bounds = [*accumulate(map(operator.sub, step.ends, step.starts), initial=0)]
    key_bounds = [*accumulate(step.ends, initial=0)]
    return PrefillInputs(
        tokens=padded(tokens, padded_tokens),
        query_bounds=padded(query_bounds, padded_rows + 1, query_bounds[-1]),
        key_bounds=padded(key_bounds, padded_rows + 1, key_bounds[-1]),
        block_table=table,
        sampling=sampling,
    )


def block_table(rows: Sequence[Progress], shape: StepShape) -> np.ndarray:
    table = np.zeros((shape.rows, shape.table_width), np.int32)
    entries = table.reshape(-1).data  # Slices of NumPy's take several times as long.
    for first, row in zip(range(0, table.size, shape.table_width), rows, strict=False):
        entries[first : first + len(row.pages)] = row.pages
    return table


def input_types(kind: StepKind, sharding: Sharding | None = None) -> BatchInputs:
    """The shapes and dtypes of what `lay_out` gives for such a step."""
    (rows, tokens, table_width), sampling = kind.shape, None

    def of(*shape: int, dtype: Any = np.int32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    if kind.samples:
        floats = of(rows, dtype=np.float32)
        sampling = SamplingInputs(of(rows, 2, dtype=np.uint32), floats, of(rows), floats)
    if tokens:
        return PrefillInputs(of(tokens), of(rows + 1), of(rows + 1), of(rows, table_width), sampling)
    return DecodeInputs(of(rows), of(rows), of(rows, table_width), sampling)


def pack(inputs: tuple[Any, ...]) -> np.ndarray:
    """One transfer in place of several, each of which costs the host 0.1 ms."""
    return np.concatenate([part.view(np.int32).ravel() for part in jax.tree.leaves(inputs)])


def unpack(like: _Inputs, packed: jax.Array) -> _Inputs:
    parts, structure = jax.tree.flatten(like)
    flat = jnp.split(packed, np.cumsum([part.size for part in parts[:-1]]))
    arrays = [x.view(part.dtype).reshape(part.shape) for x, part in zip(flat, parts, strict=True)]
    return jax.tree.unflatten(structure, arrays)


def unpack_copies(like: _Inputs, packed: jax.Array) -> _Inputs:
    """The barrier has XLA copy the parts out, so that no operator notices when `packed` moves."""
    return jax.lax.optimization_barrier(unpack(like, packed))


def padded(values: Sequence[int], size: int, filler: int = 0) -> np.ndarray:
    return np.frombuffer(array("i", values) + array("i", [filler]) * (size - len(values)), np.int32)


def sampling_inputs(step: Step) -> SamplingInputs | None:
    if not step.kind.samples:
        return None
    rows = [row.request.sampling for row in step.rows]
    seeds, temperature, top_k, top_p = zip(*rows, *[GREEDY] * (step.shape.rows - len(rows)), strict=True)
    return SamplingInputs(
        np.array(seeds, np.uint64).view(np.uint32).reshape(-1, 2),
        np.array(temperature, np.float32),
        np.array(top_k, np.int32),
        np.array(top_p, np.float32),
    )
