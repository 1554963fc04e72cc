"""Scores prompts' tokens from a step's hidden states, a block of tokens at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

import infiniops_jax
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.request import PromptScores, TopLogprobs
from infiniops_jax.engine.scheduler import Step
from infiniops_jax.engine.steps import StepFunctions
from infiniops_jax.engine.top_logprobs import as_dicts, as_report, own_logprobs, report_shape
from infiniops_jax.engine.waiting import Progress
from infiniops_jax.engine.weights import PlacedWeights
from infiniops_jax.ops.pick_tokens import OPTIONS, as_words


class ScoredChunk(NamedTuple):
    """The log-probabilities of the tokens that follow a row's positions from `start` on."""

    row: Progress
    start: int
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]


class Scorer:
    """It has one program, and holds the logits of one block at a time."""

    def __init__(self, steps: StepFunctions, weights: PlacedWeights, devices: Devices, block: int) -> None:
        self._weights, self._devices, self._block = weights, devices, block
        whole = PartitionSpec()
        on_each = devices.on_each(partial(_score, steps), (weights.specs, whole, whole), whole)
        self._jitted = jax.jit(on_each)
        self._programs: dict[Any, jax.stages.Compiled] = {}

    def program_for(self, hidden: Any) -> jax.stages.Compiled:
        """For a block of that type."""
        if (key := (hidden.shape, hidden.dtype)) not in self._programs:
            of = partial(jax.ShapeDtypeStruct, sharding=self._devices.sharding())
            inputs = of((self._block, OPTIONS.itemsize // 4 + 1), np.int32)
            self._programs[key] = self._jitted.lower(self._weights.types, of(*key), inputs).compile()
        return self._programs[key]

    def launch(self, step: Step, hidden: Sequence[jax.Array] | None) -> dict[int, jax.Array]:
        """`hidden` has the step's tokens in blocks. Gives a report for each block that needs one."""
        if hidden is None:
            raise ValueError(
                "`prompt_logprobs` needs a model whose `forward` gives every device the same states."
            )
        size = len(hidden) * self._block
        options, targets, is_scored = np.zeros(size, OPTIONS), np.zeros(size, np.int32), np.zeros(size, bool)
        for row, scores, start, places in _scored_places(step):
            options["top_count"][places], is_scored[places] = scores.top_count, True
            targets[places] = row.request.tokens[start + 1 : start + 1 + places.stop - places.start]
        inputs = np.column_stack([as_words(options), targets]).reshape(len(hidden), self._block, -1)
        program = self.program_for(hidden[0])
        return {
            index: program(self._weights.arrays, hidden[index], self._devices.replicate(inputs[index]))
            for index in np.flatnonzero(is_scored.reshape(len(hidden), -1).any(1)).tolist()
        }

    def read(self, step: Step, reports: dict[int, jax.Array]) -> list[ScoredChunk]:
        found = np.zeros(report_shape((max(reports) + 1) * self._block), np.int32)
        for index, report in reports.items():
            found[index * self._block : (index + 1) * self._block] = report
        return [
            ScoredChunk(
                row,
                start,
                own_logprobs(found[places]),
                as_dicts(found[places], scores.top_count) if scores.top_count else [],
            )
            for row, scores, start, places in _scored_places(step)
        ]


def _scored_places(step: Step) -> Iterator[tuple[Progress, PromptScores, int, slice]]:
    """Each scored row, with its first scored position, and its positions' places among the step's tokens."""
    firsts = [
        *accumulate((end - start for start, end in zip(step.starts, step.ends, strict=True)), initial=0)
    ]
    for index, start, end in step.scored:
        row, offset = step.rows[index], firsts[index] - step.starts[index]
        assert row.request.scores
        yield row, row.request.scores, start, slice(start + offset, end + offset)


def _score(steps: StepFunctions, arrays: list[jax.Array], hidden: jax.Array, inputs: jax.Array) -> jax.Array:
    """`inputs` has each token's options, and then the token that follows it."""

    @infiniops_jax.fuse
    def scored(arrays: list[jax.Array], hidden: jax.Array, options: jax.Array, targets: jax.Array) -> Any:
        logits = steps.model.logits(steps.tree.join(arrays), hidden).astype(jnp.float32)
        return steps.ops.pick_tokens(logits, options, given_ids=targets)

    return as_report(*scored(arrays, hidden, inputs[:, :-1], inputs[:, -1]))
