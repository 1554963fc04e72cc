"""Keeps the KV cache on the devices, and compiles and launches steps."""

import logging
from collections import deque
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from infiniops_jax.engine import kv_cache
from infiniops_jax.engine.batch_inputs import BatchInputs, DecodeInputs, lay_out, pack, unpack
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.scheduler import Step
from infiniops_jax.engine.shapes import Limits, StepShape
from infiniops_jax.engine.steps import DeviceState, StepFunctions
from infiniops_jax.engine.weights import PlacedWeights

_logger = logging.getLogger("infiniops_jax.llama")

_refill = jax.jit(unpack, donate_argnums=0, keep_unused=True)
_Kind = tuple[StepShape, bool]  # A step's shape, and whether it samples.


class Runner:
    """The model runner: it compiles and launches steps, and reads their results.

    It keeps each kind of decode step's inputs at fixed addresses, or XLA would record its graph again.
    A step that repeats the one before sends nothing to the device.
    """

    def __init__(
        self, steps: StepFunctions, weights: PlacedWeights, devices: Devices, limits: Limits
    ) -> None:
        self.steps, self.weights, self._devices, self._limits = steps, weights, devices, limits
        self.pool_pages = 0
        self.compiled: dict[tuple[_Kind, int], jax.stages.Compiled] = {}
        # This copy is queued behind the step. A fetch would begin only once the host saw the step end.
        self._to_host = jax.jit(jnp.copy, out_shardings=devices.sharding().with_memory_kind("pinned_host"))
        self._begin()

    def free_cache(self) -> None:
        """Forget the cache and the steps in flight."""
        for cache in jax.tree.leaves(self.state.caches):
            cache.delete()  # A traceback may still refer to it.
        self._begin()

    def _begin(self) -> None:
        self.state = DeviceState([], None)
        self._inputs: Any = None  # Of the last decode step.
        self._kind: Any = None  # Of that step.
        self._idle_inputs: dict[_Kind, BatchInputs] = {}
        self._unreported = 0
        self._reports: deque[tuple[jax.Array, int]] = deque()  # Each with its number of new steps.
        self._unread: list[tuple[list[int], list[float]]] = []  # Newest first.

    def launch(self, step: Step, pool_pages: int) -> None:
        if pool_pages != self.pool_pages or not self.state.caches:
            self._resize_cache(pool_pages)
        self.weights.require_alive()  # On several devices, a deleted buffer crashes jaxlib.
        if step.shape.tokens:
            self._prefill(step)
        else:
            self._decode(step)
        self._unreported += 1
        if not step.repeats or self._unreported == self._limits.steps_per_report:
            self._send_report()

    def read(self) -> tuple[list[int], list[float]]:
        """Wait for the oldest step that is unread. Gives each row's token and log-probability."""
        if not self._unread:
            if not self._reports:
                self._send_report()
            report, count = self._reports.popleft()
            results = np.asarray(report)[:count]
            self._unread = [(tokens.tolist(), bits.view(np.float32).tolist()) for tokens, bits in results]
        return self._unread.pop()

    def _send_report(self) -> None:
        self._reports.append((self._to_host(self.state.results), self._unreported))
        self._unreported = 0

    def _prefill(self, step: Step) -> None:
        """The step unpacks its own inputs. A call for that would delay a lone prompt by 0.5 ms."""
        inputs = lay_out(step, self._limits.page_size)
        packed = self._packed(inputs)
        compiled = self._compiled(_kind_of(step, inputs), inputs, packed)
        self.state = compiled(self.weights.arrays, self.state, packed)

    def _decode(self, step: Step) -> None:
        if not step.repeats:
            self._send(lay_out(step, self._limits.page_size), step)
        compiled = self._compiled(self._kind, self._inputs, self._inputs)
        self.state, self._inputs = compiled(self.weights.arrays, self.state, self._inputs)

    def _packed(self, inputs: BatchInputs) -> Any:
        return self._devices.replicate(pack(inputs)) if self._devices.size > 1 else pack(inputs)

    def _send(self, inputs: BatchInputs, step: Step) -> None:
        """Into the buffers that the last step of its kind had."""
        if self._inputs is not None:
            self._idle_inputs[self._kind] = self._inputs
        self._kind = _kind_of(step, inputs)
        # New buffers are refilled too, so that a kind's first step compiles all that it will ever need.
        buffers = self._idle_inputs.pop(self._kind, None) or jax.tree.map(self._devices.replicate, inputs)
        self._inputs = _refill(buffers, self._packed(inputs))

    def _compiled(self, kind: _Kind, inputs: BatchInputs, sent: Any) -> jax.stages.Compiled:
        key = kind, self.pool_pages
        if key not in self.compiled:
            name = "decode" if isinstance(inputs, DecodeInputs) else "prefill"
            _logger.info(
                "Compiling the %s step (batch %d, tokens %d)", name, kind[0].rows, len(inputs.tokens)
            )
            self.compiled[key] = self._jit(inputs).lower(self.weights.arrays, self.state, sent).compile()
        return self.compiled[key]

    def _jit(self, inputs: BatchInputs) -> Any:
        decodes, whole = isinstance(inputs, DecodeInputs), PartitionSpec()
        step: Any = (
            self.steps.decode if decodes else partial(self.steps.prefill, jax.tree.map(jax.typeof, inputs))
        )
        state = DeviceState(kv_cache.partition_spec(self.steps.layout), whole)
        step = self._devices.on_each(
            step, (self.weights.specs, state, whole), (state, whole) if decodes else state
        )
        return jax.jit(step, donate_argnums=(1, 2) if decodes else 1, keep_unused=True)

    def _resize_cache(self, pages: int) -> None:
        self.pool_pages = 0  # If there is no room for it, the engine starts again with its smallest pool.
        if self.state.caches:
            kv_cache.grow(self.state.caches, self.steps.layout, pages, self._devices)
        else:
            results = np.zeros((self._limits.steps_per_report, 2, self._limits.max_rows), np.int32)
            caches = kv_cache.allocate(self.steps.layout, pages, self._limits.page_size, self._devices)
            self.state = DeviceState(caches, self._devices.replicate(results))
        self.compiled = {key: step for key, step in self.compiled.items() if key[1] == pages}
        self.pool_pages = pages


def _kind_of(step: Step, inputs: BatchInputs) -> _Kind:
    return step.shape, inputs.sampling is not None
