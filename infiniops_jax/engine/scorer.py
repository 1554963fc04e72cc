"""Scores prompts' tokens from a step's hidden states, a block of tokens at a time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.logits import with_best
from infiniops_jax.engine.request import TopLogprobs
from infiniops_jax.engine.scheduler import Step
from infiniops_jax.engine.shapes import Limits
from infiniops_jax.engine.steps import StepFunctions
from infiniops_jax.engine.top_logprobs import as_dicts, padded_count
from infiniops_jax.engine.waiting import Progress
from infiniops_jax.engine.weights import PlacedWeights


class ScoredChunk(NamedTuple):
    """The log-probabilities of the tokens that follow a row's positions from `start` on."""

    row: Progress
    start: int
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]


class Scorer:
    """It holds the logits of one block at a time, which is about what a step with the most rows holds."""

    def __init__(
        self, steps: StepFunctions, weights: PlacedWeights, devices: Devices, limits: Limits
    ) -> None:
        self._steps, self._weights, self._devices = steps, weights, devices
        self._block = max(limits.max_rows, limits.least_tokens)
        self._programs: dict[int, Callable[..., jax.Array]] = {}

    def launch(self, step: Step, hidden: jax.Array | None) -> list[jax.Array]:
        """A block each, with the scored rows' tokens end to end."""
        if hidden is None:
            raise ValueError(
                "`prompt_logprobs` needs a model whose `forward` gives every device the same states."
            )
        firsts = np.cumsum([0, *step.ends]) - np.cumsum([0, *step.starts])
        places, targets, top_count = [], [], 0
        for index, start, end in step.scored:
            request = step.rows[index].request
            assert request.scores
            places.append(np.arange(start, end) + (firsts[index] - step.starts[index]))
            targets.append(np.array(request.tokens[start + 1 : end + 1]))
            top_count = max(top_count, request.scores.top_count)
        pairs = np.array([np.concatenate(places), np.concatenate(targets)], np.int32)
        size = min(self._block, step.shape.tokens)
        pairs = np.pad(pairs, [(0, 0), (0, -pairs.shape[1] % size)])
        program = self._program(padded_count(top_count, self._steps.model.vocab_size))
        blocks = np.split(pairs, pairs.shape[1] // size, axis=1)
        return [program(self._weights.arrays, hidden, self._devices.replicate(block)) for block in blocks]

    def read(self, step: Step, blocks: list[jax.Array]) -> list[ScoredChunk]:
        found, chunks = np.concatenate([np.asarray(block) for block in blocks]), []
        for index, start, end in step.scored:
            own, found, row = found[: end - start], found[end - start :], step.rows[index]
            assert row.request.scores
            top = as_dicts(own[:, :, 1 : 1 + count]) if (count := row.request.scores.top_count) else []
            chunks.append(ScoredChunk(row, start, own[:, 1, 0].view(np.float32).tolist(), top))
        return chunks

    def _program(self, top_count: int) -> Callable[..., jax.Array]:
        if top_count not in self._programs:
            score, whole = partial(_score, self._steps, top_count), PartitionSpec()
            on_each = self._devices.on_each(score, (self._weights.specs, whole, whole), whole)
            self._programs[top_count] = jax.jit(on_each)
        return self._programs[top_count]


def _score(
    steps: StepFunctions, top_count: int, arrays: list[jax.Array], hidden: jax.Array, block: jax.Array
) -> jax.Array:
    places, targets = block
    logits = steps.model.logits(steps.tree.join(arrays), steps.ops.embedding(places, hidden))
    return with_best(steps.ops, logits.astype(jnp.float32), targets, top_count)
