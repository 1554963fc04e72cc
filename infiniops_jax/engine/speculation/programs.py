"""Lowers the steps of an engine that speculates, from their sizes alone."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from infiniops_jax.engine import kv_cache
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.programs import StepKey, lower_step, never_inline, refill
from infiniops_jax.engine.sampler import Sampler
from infiniops_jax.engine.shapes import Limits, StepKind
from infiniops_jax.engine.speculation.inputs import CatchUpInputs, ChunkInputs, input_types
from infiniops_jax.engine.speculation.picking import pick_chains
from infiniops_jax.engine.speculation.setup import Speculation
from infiniops_jax.engine.speculation.state import Slots, SpeculativeState, Verified
from infiniops_jax.engine.speculation.steps import Arrays, SpeculativeSteps
from infiniops_jax.engine.steps import StepFunctions
from infiniops_jax.engine.weights import PlacedWeights


class SpeculativePrograms:
    """The programs of one model's steps with one drafter.

    Attributes:
        carried: The types of a state's `results` and `slots`.
        sampler: Its program also accepts the drafts.
    """

    def __init__(
        self,
        plain: StepFunctions,
        weights: PlacedWeights,
        speculation: Speculation,
        devices: Devices,
        limits: Limits,
        is_processed: bool,
    ) -> None:
        self._steps = SpeculativeSteps(plain, speculation.drafter)
        self._devices, self._limits, self._state_type = devices, limits, speculation.state_type
        self._weight_specs = Arrays(weights.specs, speculation.weights.specs)
        self._weight_types = Arrays(weights.types, speculation.weights.types)
        each = self._int32s(limits.max_rows)
        self.carried = self._int32s(*limits.results_shape), Slots(each, each, self._states(limits.max_rows))
        pick = partial(pick_chains, plain.ops, is_processed)
        self.sampler = Sampler(
            pick, lambda kind: (self.carried, self._outputs(kind)), plain.model.vocab_size, limits, devices
        )

    def lower(self, key: StepKey) -> list[jax.stages.Lowered]:
        """The step, and then the small programs that go with it, in the order of `StepPrograms.lower`."""
        steps, devices, whole, kind = self._steps, self._devices, PartitionSpec(), key.kind
        layouts = [steps.plain.layout, *steps.drafter.layouts]
        types = [
            kv_cache.cache_types(each, key.pool_pages, self._limits.page_size, devices) for each in layouts
        ]
        specs = list(map(kv_cache.partition_spec, layouts))
        arguments = self._weight_types, SpeculativeState(types[0], *self.carried, types[1:])
        state = SpeculativeState(specs[0], whole, whole, specs[1:])
        inputs = input_types(kind, devices.sharding())
        packed = self._int32s(sum(part.size for part in jax.tree.leaves(inputs)))
        lower = partial(lower_step, devices, arguments, (self._weight_specs, state))

        if isinstance(inputs, CatchUpInputs):
            return [lower(partial(steps.catch_up, inputs, kind.shape.tokens), state, (1,), packed)]
        if isinstance(inputs, ChunkInputs):
            if kind.gives_logits:
                prefill = partial(steps.prefill_logits, inputs, self._limits.scored_tokens)
                return [lower(prefill, (state, whole, whole), (1,), packed), self.sampler.lower(kind)]
            return [lower(partial(steps.prefill, inputs), state, (1,), packed)]
        step: Any = partial(steps.verify_logits if kind.gives_logits else steps.verify, kind.drafts)
        step = partial(never_inline, step) if devices.on_cpu else step
        if not kind.gives_logits:
            return [lower(step, state, (1,), inputs), refill.lower(inputs, packed)]
        outputs = self._outputs(kind)
        return [
            lower(step, (state, whole), (1, 3), inputs, outputs, self.sampler.table_types(kind)),
            refill.lower(inputs, packed),
            jax.jit(partial(jax.tree.map, jnp.zeros_like, outputs), out_shardings=devices.sharding()).lower(),
            self.sampler.lower(kind),
        ]

    def _outputs(self, kind: StepKind) -> tuple[Any, Verified]:
        """Of a step that gives logits."""
        rows, width = kind.shape.rows, 1 + kind.drafts
        logits = self._int32s(rows * width, self._steps.plain.model.vocab_size).update(dtype=np.float32)
        each = self._int32s(rows)
        return logits, Verified(each, each, each, self._int32s(rows, kind.drafts), self._states(rows, width))

    def _int32s(self, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.int32, sharding=self._devices.sharding())

    def _states(self, *rows: int) -> jax.ShapeDtypeStruct | None:
        state = self._state_type
        return None if state is None else self._int32s(*rows, *state.shape).update(dtype=state.dtype)
