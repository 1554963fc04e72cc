"""Picks the tokens of the steps that have options which the plain steps lack.

Its program is apart from the model's step, so that the host can work out grammars' masks during that.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.logit_biases import LogitBiases
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.request import NO_EXTRAS, Request, TopLogprobs
from infiniops_jax.engine.row_tables import GrammarMasks, TokenCounts
from infiniops_jax.engine.scheduler import Step
from infiniops_jax.engine.shapes import Limits, StepKind
from infiniops_jax.engine.steps import results_with
from infiniops_jax.engine.top_logprobs import as_dicts, as_report
from infiniops_jax.ops.pick_tokens import BIAS, OPTIONS, as_words

_WORDS = OPTIONS.itemsize // 4
OperandTypes = Callable[[StepKind], tuple[Any, Any]]


class SamplerTables(NamedTuple):
    """The operands of `pick_tokens` that hold a step's options."""

    options: Any
    counts: Any
    biases: Any


class Sampler:
    """It has one program for each number of rows, whatever their options are."""

    def __init__(
        self, pick: Callable[..., Any], types: OperandTypes, vocabulary: int, limits: Limits, devices: Devices
    ) -> None:
        """`pick` has the form of `pick_each`, and `types` gives those of its `results` and `logits`."""
        self._types, self._devices = types, devices
        self._counts = TokenCounts(limits.max_rows, vocabulary, devices)
        self._masks = GrammarMasks(limits.max_rows, vocabulary, devices)
        self._biases = LogitBiases(devices)
        on_each = devices.on_each(pick, PartitionSpec(), PartitionSpec())
        self._jitted = jax.jit(on_each, donate_argnums=(0, 1, 2))
        self._lowered: dict[tuple[int, int, int], jax.stages.Lowered] = {}
        self._compiled: dict[tuple[int, int, int], jax.stages.Compiled] = {}
        # Of the last step, for those that repeat it.
        self._program: jax.stages.Compiled
        self._options: jax.Array
        self._has_top: bool

    def free(self) -> None:
        self._counts.free()
        self._masks.free()
        self._biases.free()

    def lower(self, kind: StepKind, biases: int = LogitBiases.LEAST) -> jax.stages.Lowered:
        """Any thread may compile it, and then it need not be compiled again."""
        if (key := (kind.shape.rows, kind.drafts, biases)) not in self._lowered:
            results, logits = self._types(kind)
            options, counts, records = self.table_types(kind, biases)
            self._lowered[key] = self._jitted.lower(
                results, options, counts, logits, self._masks.type, records
            )
        return self._lowered[key]

    def table_types(self, kind: StepKind, biases: int = LogitBiases.LEAST) -> SamplerTables:
        of = partial(jax.ShapeDtypeStruct, dtype=np.int32, sharding=self._devices.sharding())
        return SamplerTables(
            of((kind.shape.rows, _WORDS)), self._counts.type, of((biases, BIAS.itemsize // 4))
        )

    def tables(self) -> SamplerTables:
        """Of the step that was last prepared, for its drafts. They have the least room for biases."""
        return SamplerTables(self._options, self._counts.table, self._biases.first_records)

    def prepare(self, step: Step) -> None:
        """Send its options, before `launch`."""
        if not step.repeats:
            self._send(step)

    def warm_up(self) -> None:
        """Compile what it needs beside the programs of `lower`."""
        self._counts.warm_up()
        self._masks.warm_up()

    def launch(self, step: Step, logits: Any, results: Any) -> tuple[Any, jax.Array | None]:
        """The next results, and a report of the best tokens if a row wants them."""
        if step.is_constrained:
            self._masks.fill([request.grammar for request in _requests(step) if request.grammar])
        results, self._options, self._counts.table, report = self._program(
            results, self._options, self._counts.table, logits, self._masks.table, self._biases.array
        )
        return results, report if self._has_top else None

    def read(self, step: Step, report: np.ndarray) -> list[tuple[Request, list[TopLogprobs]]]:
        """For the rows that made a token and want the best ones: at that token, and after each draft."""
        counts = [(request.extras or NO_EXTRAS).top_logprobs for request in _requests(step)]
        most, width = max(counts), 1 + step.kind.drafts
        found = as_dicts(report[: len(counts) * width], most)
        chains = (found[first : first + width] for first in range(0, len(found), width))
        return [
            (row.request, chain if count == most else [dict(islice(best.items(), count)) for best in chain])
            for row, count, chain in zip(step.rows, counts, chains, strict=False)
            if count and not row.is_abandoned
        ]

    def _send(self, step: Step) -> None:
        requests, rows = _requests(step), step.shape.rows
        extras = [request.extras or NO_EXTRAS for request in requests]
        options = np.zeros(rows, OPTIONS)
        options["mask_row"] = options["counts_row"] = -1
        own = options[: len(requests)]
        own["position"] = [end - 1 for end in step.ends[: len(requests)]]
        _copy_fields(own, [request.sampling for request in requests])
        _copy_fields(own, extras)
        own["top_count"] = [each.top_logprobs for each in extras]
        constrained = [index for index, request in enumerate(requests) if request.grammar]
        own["mask_row"][constrained] = np.arange(len(constrained))
        penalised = [index for index, each in enumerate(extras) if each.has_penalties]
        own["counts_row"][penalised] = self._counts.rows_of([step.rows[index] for index in penalised])
        own["first_bias"], own["bias_count"] = self._biases.send(requests, step.ends)

        self._options, self._has_top = (
            self._devices.replicate(as_words(options)),
            bool(own["top_count"].any()),
        )
        if (key := (rows, step.kind.drafts, len(self._biases.array))) not in self._compiled:
            self._compiled[key] = self.lower(step.kind, key[-1]).compile()
        self._program = self._compiled[key]


def _requests(step: Step) -> list[Request]:
    """Those that get a token."""
    return [row.request for row in step.rows[: step.new_tokens]]


def _copy_fields(records: np.ndarray, rows: Sequence[Any]) -> None:
    """From named tuples, where a name is that of a field."""
    for name, column in zip(rows[0]._fields if rows else (), zip(*rows, strict=True), strict=True):
        if name in (OPTIONS.names or ()):
            records[name] = np.array(column, OPTIONS[name])


def plain_types(vocabulary: int, limits: Limits, devices: Devices, kind: StepKind) -> tuple[Any, Any]:
    of = partial(jax.ShapeDtypeStruct, sharding=devices.sharding())
    return of(limits.results_shape, np.int32), of((kind.shape.rows, vocabulary), np.float32)


def pick_each(
    ops: Operators,
    is_processed: bool,
    results: jax.Array,
    options: jax.Array,
    counts: jax.Array,
    logits: jax.Array,
    masks: jax.Array,
    biases: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """It gives the next step's options, so that the host sends nothing while the rows stay the same."""
    tokens, logprobs, counts = ops.pick_tokens(
        logits, options, masks=masks, biases=biases, counts=counts, processed=is_processed
    )
    report = padded_report(tokens, logprobs, results)
    return results_with(tokens[:, 0], logprobs[:, 0], results), options + is_field("position"), counts, report


def padded_report(tokens: jax.Array, logprobs: jax.Array, results: jax.Array) -> jax.Array:
    """Of one size, so that one program takes any to the host."""
    return jnp.pad(as_report(tokens, logprobs), [(0, results.shape[-1] - len(tokens)), (0, 0), (0, 0)])


def is_field(name: str) -> np.ndarray:
    """A row of options that has 1 in the word of that integer field."""
    return as_words(np.array([tuple(each == name for each in OPTIONS.names or ())], OPTIONS))
