"""Lowers a step from its sizes alone, with no array, so that any thread can do it at any time."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from infiniops_jax.engine import kv_cache
from infiniops_jax.engine.batch_inputs import DecodeInputs, PrefillInputs, input_types, unpack
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.shapes import Limits, StepKind
from infiniops_jax.engine.steps import DeviceState, StepFunctions
from infiniops_jax.engine.weights import PlacedWeights

_refill = jax.jit(unpack, donate_argnums=0, keep_unused=True)


class StepKey(NamedTuple):
    """All that a compiled step is for."""

    kind: StepKind
    pool_pages: int

    def __str__(self) -> str:
        (rows, tokens, table_width), samples, gives_logits = self.kind
        ending = "for the sampler" if gives_logits else "sampled" if samples else "greedy"
        return (
            f"the {'prefill' if tokens else 'decode'} step (batch {rows}, tokens {tokens or rows}, "
            f"{ending}, {table_width} of {self.pool_pages} pages a row)"
        )


class StepPrograms:
    """The programs of one model's steps."""

    def __init__(
        self, steps: StepFunctions, weights: PlacedWeights, devices: Devices, limits: Limits
    ) -> None:
        self._steps, self._devices, self._page_size = steps, devices, limits.page_size
        self._weight_specs = weights.specs
        self._weight_types = list(map(_type_of, weights.arrays))
        self.results_shape = limits.steps_per_report, 2, limits.max_rows

    def lower(self, key: StepKey) -> list[jax.stages.Lowered]:
        """The step. A decode step is followed by the program that unpacks new inputs into its buffers."""
        steps, devices, whole = self._steps, self._devices, PartitionSpec()
        int32s = partial(jax.ShapeDtypeStruct, dtype=np.int32, sharding=devices.sharding())
        caches = kv_cache.cache_types(steps.layout, key.pool_pages, self._page_size, devices)
        arguments = self._weight_types, DeviceState(caches, int32s(self.results_shape))
        inputs = input_types(key.kind, devices.sharding())
        packed = int32s((sum(part.size for part in jax.tree.leaves(inputs)),))
        state = DeviceState(kv_cache.partition_spec(steps.layout), whole)

        def lower(step: Any, out_specs: Any, donated: tuple[int, ...], *others: Any) -> jax.stages.Lowered:
            on_each = devices.on_each(step, (self._weight_specs, state, *[whole] * len(others)), out_specs)
            return jax.jit(on_each, donate_argnums=donated, keep_unused=True).lower(*arguments, *others)

        if isinstance(inputs, PrefillInputs):
            if key.kind.gives_logits:
                return [lower(partial(steps.prefill_logits, inputs), (state, whole, whole), (1,), packed)]
            return [lower(partial(steps.prefill, inputs), state, (1,), packed)]
        step: Any = steps.decode_logits if key.kind.gives_logits else steps.decode
        step = partial(_never_inline, step) if devices.on_cpu else step
        if key.kind.gives_logits:
            logits = int32s((key.kind.shape.rows, steps.model.vocab_size), dtype=np.float32)
            decode = lower(step, (state, whole, whole), (1, 2, 3), inputs, logits)
        else:
            decode = lower(step, (state, whole), (1, 2), inputs)
        return [decode, _refill.lower(inputs, packed)]


def _never_inline(decode: Any, weights: Any, state: DeviceState, inputs: DecodeInputs, *rest: Any) -> Any:
    """XLA:CPU runs a program of few FLOPs on the calling thread, and it counts none in a custom call.

    The host could then not prepare the next step meanwhile. So this adds a small sum that XLA does count.
    """
    zero = jax.lax.optimization_barrier(jnp.zeros(2048, jnp.int32)).sum(dtype=jnp.int32)
    return decode(weights, state, inputs._replace(lengths=inputs.lengths + zero), *rest)


def _type_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    place = getattr(array, "format", array.sharding)  # With its layout, which an array of keys lacks.
    return jax.ShapeDtypeStruct(
        array.shape, array.dtype, sharding=place, weak_type=jax.typeof(array).weak_type
    )
