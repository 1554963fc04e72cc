"""Sends the sampler each step's options, and launches it."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from infiniops_jax.engine.batch_inputs import pack, sampling_inputs
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.request import MAX_TOP_LOGPROBS, NO_EXTRAS, Extras, Request, TopLogprobs
from infiniops_jax.engine.sampler_step import (
    Biases,
    Penalties,
    Reported,
    SamplerInputs,
    SamplerState,
    sampler_step,
)
from infiniops_jax.engine.scheduler import Step
from infiniops_jax.engine.shapes import bucket
from infiniops_jax.engine.token_counts import TokenCounts
from infiniops_jax.engine.top_logprobs import as_dicts, padded_count

_LEAST_BIASES, _BIASES_GROWTH = 1024, 16
_NEVER = np.iinfo(np.int32).max  # As a position, a row or a slot.
_HUGE = 1e37  # A larger bias could make a logit infinite.


class Sampler:
    """Picks the tokens of the steps that give logits. Its program has only the parts that the rows use."""

    def __init__(
        self, ops: Operators, vocabulary: int, max_rows: int, devices: Devices, is_processed: bool
    ) -> None:
        self._ops, self._vocabulary, self._max_rows = ops, vocabulary, max_rows
        self._devices, self._is_processed = devices, is_processed
        self._counts = TokenCounts(vocabulary, max_rows, devices)
        self._programs: dict[Any, Callable[..., SamplerState]] = {}
        self.free()

    def free(self) -> None:
        self._counts.free()
        self._top: Any = None
        self._packed: Any = None
        self._bias_arrays: dict[Request, np.ndarray] = {}

    def launch(self, step: Step, logits: jax.Array, results: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """The next results, and the best tokens if a row wants them. The next launch donates both."""
        if not step.repeats:
            self._send(step)
        masks = self._devices.replicate(self._masks(step)) if step.is_constrained else None
        counts, top = (
            self._counts.table if self._has_penalties else None,
            self._top if self._has_top else None,
        )
        results, self._packed, counts, top = self._program(
            SamplerState(results, self._packed, counts, top), logits, masks
        )
        if self._has_penalties:
            self._counts.table = counts
        if self._has_top:
            self._top = top
        return results, top

    def read(self, step: Step, top: np.ndarray) -> list[tuple[Request, TopLogprobs]]:
        """For the rows that made a token and want the best ones."""
        counts = [(row.request.extras or NO_EXTRAS).top_logprobs for row in step.rows[: step.new_tokens]]
        most = min(max(counts), self._vocabulary)
        return [
            (row.request, best if count >= most else dict(islice(best.items(), count)))
            for row, count, best in zip(
                step.rows, counts, as_dicts(top[: len(counts), :, :most]), strict=False
            )
            if count and not row.is_abandoned
        ]

    def _send(self, step: Step) -> None:
        spare = step.shape.rows - len(step.rows)
        extras = [row.request.extras or NO_EXTRAS for row in step.rows] + [NO_EXTRAS] * spare
        samples = any(row.request.sampling.temperature for row in step.rows)
        min_p = np.array([each.min_p for each in extras], np.float32)
        inputs = SamplerInputs(
            positions=np.array(step.ends + [1] * spare, np.int32) - 1,
            sampling=sampling_inputs(step) if samples else None,
            min_p=min_p if min_p.any() else None,
            penalties=self._penalties(step, extras),
            biases=self._biases(step, extras),
        )
        top_count = max([0, *(each.top_logprobs for each in extras[: step.new_tokens])])
        filters = inputs.sampling and (inputs.sampling.top_k.any() or inputs.sampling.top_p.min() < 1)
        reported = Reported(
            padded_count(top_count, self._vocabulary),
            self._is_processed,
            self._is_processed and bool(filters),
        )
        self._has_penalties, self._has_top = inputs.penalties is not None, top_count > 0
        if self._has_top and self._top is None:
            self._top = self._devices.replicate(np.zeros((self._max_rows, 2, MAX_TOP_LOGPROBS), np.int32))
        self._program = self._program_for(inputs, reported)
        self._packed = self._devices.replicate(pack(inputs))

    def _program_for(self, inputs: SamplerInputs, reported: Reported) -> Callable[..., SamplerState]:
        parts, structure = jax.tree.flatten(inputs)
        if (key := (structure, *(part.shape for part in parts), reported)) not in self._programs:
            like = jax.tree.map(lambda part: jax.ShapeDtypeStruct(part.shape, part.dtype), inputs)
            step, whole = partial(sampler_step, self._ops, like, reported), PartitionSpec()
            self._programs[key] = jax.jit(self._devices.on_each(step, whole, whole), donate_argnums=0)
        return self._programs[key]

    def _penalties(self, step: Step, extras: list[Extras]) -> Penalties | None:
        if not (rows := [row for row, own in zip(step.rows, extras, strict=False) if own.has_penalties]):
            return None
        slot_of, slots = self._counts.slots_of(rows), np.full(len(extras), _NEVER, np.int32)
        slots[: len(step.rows)] = [slot_of.get(row, _NEVER) for row in step.rows]
        counted = slots.copy()
        counted[step.new_tokens :] = _NEVER
        values = [(own.repetition_penalty, own.presence_penalty, own.frequency_penalty) for own in extras]
        return Penalties(slots, counted, *np.array(values, np.float32).T.copy())

    def _biases(self, step: Step, extras: list[Extras]) -> Biases | None:
        before, self._bias_arrays, rows = self._bias_arrays, {}, []
        for index, (row, own) in enumerate(zip(step.rows[: step.new_tokens], extras, strict=False)):
            request = row.request
            if own.logit_bias or step.ends[index] < request.prompt_length + own.min_new_tokens:
                self._bias_arrays[request] = (
                    before[request] if request in before else _biases_of(request, own)
                )
                rows.append(index)
        if not rows:
            return None
        arrays = list(self._bias_arrays.values())
        entries = np.vstack([np.repeat(rows, [each.shape[1] for each in arrays]), np.hstack(arrays)])
        padded = np.zeros((4, bucket(entries.shape[1], _LEAST_BIASES, _BIASES_GROWTH)), np.int32)
        padded[0], padded[:, : entries.shape[1]] = _NEVER, entries
        return Biases(padded[0], padded[1], padded[2].view(np.float32), padded[3])

    def _masks(self, step: Step) -> np.ndarray:
        """The model's step has been launched, so the device works meanwhile."""
        masks = np.full((step.shape.rows, -(-self._vocabulary // 32)), -1, np.int32)
        for row, words in zip(step.rows[: step.new_tokens], masks, strict=False):
            if row.request.grammar:
                row.request.grammar.fill_mask(words)
        return masks


def _biases_of(request: Request, extras: Extras) -> np.ndarray:
    """`[3, entries]`: the tokens, the values' bits and the ends. `min_new_tokens` is a bias that ends."""
    entries = [(token, bias, _NEVER) for token, bias in extras.logit_bias]
    if extras.min_new_tokens:
        end = min(request.prompt_length + extras.min_new_tokens - 1, _NEVER)
        entries += [(token, -np.inf, end) for token in sorted(request.end_tokens) if 0 <= token < _NEVER]
    tokens, values, ends = np.array(entries, np.float64).reshape(-1, 3).T
    bits = np.where(np.isfinite(values), values.clip(-_HUGE, _HUGE), values).astype(np.float32).view(np.int32)
    return np.stack([tokens.astype(np.int32), bits, ends.astype(np.int32)])
