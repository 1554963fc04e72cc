"""Launches the steps of an engine that speculates."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from infiniops_jax.engine import kv_cache
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.programs import StepKey
from infiniops_jax.engine.runner import Runner
from infiniops_jax.engine.scheduler import Step
from infiniops_jax.engine.shapes import Limits
from infiniops_jax.engine.speculation.inputs import lay_out, lay_out_catch_up
from infiniops_jax.engine.speculation.programs import SpeculativePrograms
from infiniops_jax.engine.speculation.setup import Speculation
from infiniops_jax.engine.speculation.state import SpeculativeState
from infiniops_jax.engine.speculation.steps import Arrays
from infiniops_jax.engine.steps import StepFunctions
from infiniops_jax.engine.weights import PlacedWeights


class SpeculativeRunner(Runner):
    """It also keeps the slots and the drafter's caches."""

    def __init__(
        self,
        steps: StepFunctions,
        weights: PlacedWeights,
        devices: Devices,
        limits: Limits,
        processed_logprobs: bool,
        speculation: Speculation,
    ) -> None:
        self._layouts, self._draft_weights = speculation.drafter.layouts, speculation.weights
        self._programs = SpeculativePrograms(steps, weights, speculation, devices, limits, processed_logprobs)
        super().__init__(steps, weights, devices, limits, self._programs)

    def _allocate(self, pages: int) -> SpeculativeState:
        devices, (_, types) = self._devices, self._programs.carried
        slots = jax.tree.map(lambda each: devices.replicate(np.zeros(each.shape, each.dtype)), types)
        drafts = [
            kv_cache.allocate(layout, pages, self._limits.page_size, devices) for layout in self._layouts
        ]
        caches, results = super()._allocate(pages)
        return SpeculativeState(caches, results, slots, drafts)

    def _grow(self, pages: int) -> None:
        super()._grow(pages)
        for caches, layout in zip(self.state.draft_caches, self._layouts, strict=True):
            kv_cache.grow(caches, layout, pages, self._devices)

    def _run(self, step: Step, run: jax.stages.Compiled, helpers: Sequence[jax.stages.Compiled]) -> None:
        arrays = Arrays(self.weights.arrays, self._draft_weights.arrays)
        for launch in step.draft_plan.catch_ups:
            (catch_up,) = self._compiler.get(StepKey(launch.kind, self.pool_pages))
            self.state = catch_up(arrays, self.state, self._packed(lay_out_catch_up(launch)))
        if not (step.shape.tokens or step.repeats):
            self._send(step.kind, lay_out(step), refill=helpers[0])
        inputs = self._packed(lay_out(step)) if step.shape.tokens else self._inputs
        if not step.kind.gives_logits:
            self.state = run(arrays, self.state, inputs)
        elif step.shape.tokens:
            self.state, outputs, hidden = run(arrays, self.state, inputs)
            self._sampler.prepare(step)
            self._pick(step, outputs, hidden)
        else:
            if self._logits is None or self._logits[1].drafts.shape != (step.shape.rows, step.kind.drafts):
                self._logits = None  # So that the two are not held together.
                self._logits = helpers[1]()
            self._sampler.prepare(step)
            self.state, self._logits = run(arrays, self.state, inputs, self._logits, self._sampler.tables())
            self._pick(step, self._logits, None)

    def _pick(self, step: Step, outputs: Any, hidden: Sequence[jax.Array] | None) -> None:
        results, slots = self._launch_sampler(step, outputs, hidden, (self.state.results, self.state.slots))
        self.state = self.state._replace(results=results, slots=slots)
