"""Keeps the KV cache on the devices, and launches steps."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.engine import kv_cache
from infiniops_jax.engine.batch_inputs import lay_out, pack
from infiniops_jax.engine.compiler import Compiler
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.programs import Programs, StepKey
from infiniops_jax.engine.request import Request, TopLogprobs
from infiniops_jax.engine.scheduler import Step
from infiniops_jax.engine.scorer import ScoredChunk, Scorer
from infiniops_jax.engine.shapes import Limits, StepKind
from infiniops_jax.engine.steps import DeviceState, StepFunctions
from infiniops_jax.engine.top_logprobs import report_shape
from infiniops_jax.engine.weights import PlacedWeights


class Runner:
    """The model runner: it launches steps, and reads their results.

    It keeps each kind of decode step's inputs at fixed addresses, or XLA would record its graph again.
    A step that repeats the one before sends nothing to the device.
    """

    def __init__(
        self,
        steps: StepFunctions,
        weights: PlacedWeights,
        devices: Devices,
        limits: Limits,
        programs: Programs,
    ) -> None:
        self.steps, self.weights, self._devices, self._limits = steps, weights, devices, limits
        self.pool_pages = 0
        self.state: Any  # A `DeviceState`, or a tuple that begins as one does.
        self._sampler = programs.sampler
        self._scorer = Scorer(steps, weights, devices, limits.scored_tokens)
        # XLA's autotuner may wait for the other processes, so they compile the same steps in the same order.
        self._compiler = Compiler(programs.lower, uses_threads=not devices.is_multi_process)
        # This copy is queued behind the step. A fetch would begin only once the host saw the step end.
        self._to_host = jax.jit(jnp.copy, out_shardings=devices.sharding().with_memory_kind("pinned_host"))
        self._begin()

    @property
    def compiled(self) -> dict[StepKey, jax.stages.Compiled]:
        """The steps that have been used at this size of the pool."""
        return {key: programs[0] for key, programs in self._compiler.ready.items()}

    def has_compiled(self, kind: StepKind, pool_pages: int) -> bool:
        return StepKey(kind, pool_pages) in self._compiler.ready

    def expect(self, kinds: Sequence[StepKind], pool_pages: int) -> None:
        """Compile these on other threads, in place of any that were expected and have not begun."""
        self._compiler.expect([StepKey(kind, pool_pages) for kind in kinds])

    def compile(self, kinds: Sequence[StepKind]) -> None:
        """Wait for the first of these, and go on with the others on other threads."""
        self.expect(kinds, self.pool_pages)
        step, *_ = self._compiler.get(StepKey(kinds[0], self.pool_pages))
        if kinds[0].gives_logits and kinds[0].shape.tokens:
            self._warm_up_sampler(hidden=step.out_info[-1])

    def _warm_up_sampler(self, hidden: Any) -> None:
        self._sampler.warm_up()
        if hidden:
            self._scorer.program_for(hidden[0])
        for rows in (self._limits.results_shape[-1], self._limits.scored_tokens):
            self._to_host(self._devices.replicate(np.zeros(report_shape(rows), np.int32)))

    def resize_cache(self, pages: int) -> None:
        """Allocate it, or grow it with its contents, unless it has that size."""
        if pages == self.pool_pages and self.state.caches:
            return
        self.pool_pages = 0  # If there is no room for it, the engine starts again with its smallest pool.
        if self.state.caches:
            self._grow(pages)
        else:
            self.state = self._allocate(pages)
            self._to_host(self.state.results)  # It compiles, which the first step need not wait for.
        self._compiler.forget(lambda key: key.pool_pages != pages)
        self.pool_pages = pages

    def _allocate(self, pages: int) -> Any:
        results = self._devices.replicate(np.zeros(self._limits.results_shape, np.int32))
        caches = kv_cache.allocate(self.steps.layout, pages, self._limits.page_size, self._devices)
        return DeviceState(caches, results)

    def _grow(self, pages: int) -> None:
        kv_cache.grow(self.state.caches, self.steps.layout, pages, self._devices)

    def free_cache(self) -> None:
        """Forget the cache and the steps in flight."""
        for array in jax.tree.leaves(self.state):
            array.delete()  # A traceback may still refer to it.
        self._begin()

    def _begin(self) -> None:
        self.state = DeviceState([], None)
        self._inputs: Any = None  # Of the last decode step.
        self._kind: Any = None  # Of that step.
        self._idle_inputs: dict[StepKind, Any] = {}
        self._unreported = 0
        self._reports: deque[tuple[jax.Array, int]] = deque()  # Each with its number of new steps.
        self._unread: list[tuple[list[int], list[float]]] = []  # Newest first.
        self._logits: Any = None  # Of the last decode step that gave them.
        self._details: deque[tuple[jax.Array | None, dict[int, jax.Array]]] = deque()
        self._sampler.free()

    def launch(self, step: Step, pool_pages: int) -> None:
        self.resize_cache(pool_pages)
        run, *helpers = self._compiler.get(StepKey(step.kind, pool_pages))
        self.weights.require_alive()  # On several devices, a deleted buffer crashes jaxlib.
        self._run(step, run, helpers)
        self._unreported += 1
        if (
            not step.repeats
            or step.draft_plan.may_be_last
            or self._unreported == self._limits.steps_per_report
        ):
            self._send_report()

    def _run(self, step: Step, run: jax.stages.Compiled, helpers: Sequence[jax.stages.Compiled]) -> None:
        if step.kind.gives_logits:
            self._launch_with_sampler(step, run, helpers)
        elif step.shape.tokens:
            # The step unpacks its own inputs. A call for that would delay a lone prompt by 0.5 ms.
            self.state = run(self.weights.arrays, self.state, self._packed(lay_out(step)))
        else:
            if not step.repeats:
                self._send(step.kind, lay_out(step), *helpers)
            self.state, self._inputs = run(self.weights.arrays, self.state, self._inputs)

    def read(self) -> tuple[list[int], list[float]]:
        """Wait for the oldest step that is unread. Gives each row's token and log-probability."""
        if not self._unread:
            if not self._reports:
                self._send_report()
            report, count = self._reports.popleft()
            results = np.asarray(report)[:count]
            self._unread = [(tokens.tolist(), bits.view(np.float32).tolist()) for tokens, bits in results]
        return self._unread.pop()

    def read_details(self, step: Step) -> tuple[list[ScoredChunk], list[tuple[Request, list[TopLogprobs]]]]:
        """The prompts' scores and the best tokens of `step`, the oldest unread one that gave logits."""
        top, blocks = self._details.popleft()
        return (
            self._scorer.read(step, blocks) if blocks else [],
            [] if top is None else self._sampler.read(step, np.asarray(top)),
        )

    def _launch_with_sampler(
        self, step: Step, run: jax.stages.Compiled, helpers: Sequence[jax.stages.Compiled]
    ) -> None:
        weights, hidden = self.weights.arrays, None
        if step.shape.tokens:
            self.state, logits, hidden = run(weights, self.state, self._packed(lay_out(step)))
        else:
            if not step.repeats:
                refill, new_logits, _ = helpers
                self._send(step.kind, lay_out(step), refill)
                if self._logits is None or len(self._logits) != step.shape.rows:
                    self._logits = None  # So that the two are not held together.
                    self._logits = new_logits()
            self.state, self._inputs, self._logits = run(weights, self.state, self._inputs, self._logits)
            logits = self._logits
        self._sampler.prepare(step)
        self.state = self.state._replace(
            results=self._launch_sampler(step, logits, hidden, self.state.results)
        )

    def _launch_sampler(
        self, step: Step, logits: Any, hidden: Sequence[jax.Array] | None, results: Any
    ) -> Any:
        """And the scorer, if the step needs it. Gives the next results."""
        blocks = jax.tree.map(self._to_host, self._scorer.launch(step, hidden)) if step.scored else {}
        results, top = self._sampler.launch(step, logits, results)
        self._details.append((None if top is None else self._to_host(top), blocks))
        return results

    def _send_report(self) -> None:
        self._reports.append((self._to_host(self.state.results), self._unreported))
        self._unreported = 0

    def _packed(self, inputs: Any) -> Any:
        return self._devices.replicate(pack(inputs)) if self._devices.size > 1 else pack(inputs)

    def _send(self, kind: StepKind, inputs: Any, refill: jax.stages.Compiled) -> None:
        """Into the buffers that the last step of its kind had."""
        if self._inputs is not None:
            self._idle_inputs[self._kind] = self._inputs
        self._kind = kind
        buffers = self._idle_inputs.pop(self._kind, None) or jax.tree.map(self._devices.replicate, inputs)
        self._inputs = refill(buffers, self._packed(inputs))
