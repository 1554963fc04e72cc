"""Lays out the steps of an engine that speculates. They name each row's slot, where its length is."""

import operator
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Sharding

from infiniops_jax.engine import batch_inputs
from infiniops_jax.engine.batch_inputs import SamplingInputs, block_table, padded, sampling_inputs
from infiniops_jax.engine.draft_plan import CatchUp
from infiniops_jax.engine.scheduler import Step
from infiniops_jax.engine.shapes import StepKind
from infiniops_jax.engine.waiting import Progress

_IN_SLOT = -1
_NO_SLOT = 2**30


class VerifyInputs(NamedTuple):
    """The inputs of a decode step. They stay the same while its rows and their pages do."""

    slots: Any
    last_positions: Any
    may_draft: Any
    block_table: Any
    sampling: SamplingInputs | None


class ChunkInputs(NamedTuple):
    """The inputs of a step that reads prompts."""

    slots: Any
    last_positions: Any
    tokens: Any  # The rows' chunks, end to end. Negative for a slot's newest token.
    starts: Any  # Negative for a slot's length.
    counts: Any
    block_table: Any
    sampling: SamplingInputs | None


class CatchUpInputs(NamedTuple):
    """The arrays of a `CatchUp`."""

    slots: Any
    distances: Any
    counts: Any
    block_table: Any


def lay_out(step: Step) -> VerifyInputs | ChunkInputs:
    rows, plan = step.shape.rows, step.draft_plan
    slots, last_positions = _slots(step.rows, rows), _last_positions(step.rows, rows)
    table, sampling = block_table(step.rows, step.shape), sampling_inputs(step)
    if not step.shape.tokens:
        return VerifyInputs(slots, last_positions, padded(plan.may_draft, rows), table, sampling)
    tokens = array("i", [_IN_SLOT] * plan.decoding_rows)
    for index in range(plan.decoding_rows, len(step.rows)):
        tokens += step.rows[index].request.tokens[step.starts[index] : step.ends[index]]
    return ChunkInputs(
        slots,
        last_positions,
        tokens=padded(tokens, step.shape.tokens),
        starts=padded([_IN_SLOT] * plan.continuing_rows + step.starts[plan.continuing_rows :], rows),
        counts=padded([*map(operator.sub, step.ends, step.starts)], rows),
        block_table=table,
        sampling=sampling,
    )


def lay_out_catch_up(launch: CatchUp) -> CatchUpInputs:
    rows, table = launch.kind.shape.rows, block_table(launch.rows, launch.kind.shape)
    distances, counts = padded(launch.distances, rows), padded(launch.counts, rows)
    return CatchUpInputs(_slots(launch.rows, rows), distances, counts, table)


def input_types(kind: StepKind, sharding: Sharding) -> VerifyInputs | ChunkInputs | CatchUpInputs:
    plain = batch_inputs.input_types(kind, sharding)
    each = jax.ShapeDtypeStruct((kind.shape.rows,), np.int32, sharding=sharding)
    if kind.is_catch_up:
        return CatchUpInputs(each, each, each, plain.block_table)
    if kind.shape.tokens:
        return ChunkInputs(each, each, plain.tokens, each, each, plain.block_table, plain.sampling)
    return VerifyInputs(each, each, each, plain.block_table, plain.sampling)


def _slots(rows: Sequence[Progress], size: int) -> np.ndarray:
    return padded([row.slot for row in rows], size, _NO_SLOT)


def _last_positions(rows: Sequence[Progress], size: int) -> np.ndarray:
    return padded([row.request.max_length - 1 for row in rows], size)
