"""Lowers a step from its sizes alone, with no array, so that any thread can do it at any time."""

from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from infiniops_jax.engine import kv_cache
from infiniops_jax.engine.batch_inputs import PrefillInputs, input_types, unpack
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.sampler import Sampler, pick_each, plain_types
from infiniops_jax.engine.shapes import Limits, StepKind
from infiniops_jax.engine.steps import DeviceState, StepFunctions
from infiniops_jax.engine.weights import PlacedWeights

refill = jax.jit(unpack, donate_argnums=0, keep_unused=True)


class StepKey(NamedTuple):
    """All that a compiled step is for."""

    kind: StepKind
    pool_pages: int

    def __str__(self) -> str:
        (rows, tokens, table_width), samples, gives_logits, drafts, is_catch_up = self.kind
        name = "catch-up" if is_catch_up else "prefill" if tokens else "verify" if drafts else "decode"
        ending = "for the sampler" if gives_logits else "sampled" if samples else "greedy"
        return (
            f"the {name} step (batch {rows}, tokens {tokens or rows * (1 + drafts)}, "
            f"{ending}, {table_width} of {self.pool_pages} pages a row)"
        )


class Programs(Protocol):
    """All that a runner compiles."""

    sampler: Sampler

    def lower(self, key: StepKey) -> list[jax.stages.Lowered]: ...


class StepPrograms:
    """The programs of one model's steps."""

    def __init__(
        self,
        steps: StepFunctions,
        weights: PlacedWeights,
        devices: Devices,
        limits: Limits,
        is_processed: bool,
    ) -> None:
        self._steps, self._devices, self._limits = steps, devices, limits
        self._weight_specs, self._weight_types = weights.specs, weights.types
        sizes = steps.model.vocab_size, limits, devices
        self.sampler = Sampler(
            partial(pick_each, steps.ops, is_processed), partial(plain_types, *sizes), *sizes
        )

    def lower(self, key: StepKey) -> list[jax.stages.Lowered]:
        """The step, and then the small programs that go with it.

        A decode step has one that unpacks new inputs into its buffers. If it gives logits, the next makes
        a buffer for those. The sampler's comes last.
        """
        steps, devices, whole, rows = self._steps, self._devices, PartitionSpec(), key.kind.shape.rows
        int32s = partial(jax.ShapeDtypeStruct, dtype=np.int32, sharding=devices.sharding())
        caches = kv_cache.cache_types(steps.layout, key.pool_pages, self._limits.page_size, devices)
        arguments = self._weight_types, DeviceState(caches, int32s(self._limits.results_shape))
        inputs = input_types(key.kind, devices.sharding())
        packed = int32s((sum(part.size for part in jax.tree.leaves(inputs)),))
        state = DeviceState(kv_cache.partition_spec(steps.layout), whole)
        lower = partial(lower_step, devices, arguments, (self._weight_specs, state))

        if isinstance(inputs, PrefillInputs):
            if key.kind.gives_logits:
                prefill = partial(steps.prefill_logits, inputs, self._limits.scored_tokens)
                return [lower(prefill, (state, whole, whole), (1,), packed), self.sampler.lower(key.kind)]
            return [lower(partial(steps.prefill, inputs), state, (1,), packed)]
        step: Any = steps.decode_logits if key.kind.gives_logits else steps.decode
        step = partial(never_inline, step) if devices.on_cpu else step
        if not key.kind.gives_logits:
            return [lower(step, (state, whole), (1, 2), inputs), refill.lower(inputs, packed)]
        logits = int32s((rows, steps.model.vocab_size), dtype=np.float32)
        return [
            lower(step, (state, whole, whole), (1, 2, 3), inputs, logits),
            refill.lower(inputs, packed),
            jax.jit(partial(jnp.zeros, logits.shape, logits.dtype), out_shardings=logits.sharding).lower(),
            self.sampler.lower(key.kind),
        ]


def lower_step(
    devices: Devices,
    arguments: tuple[Any, Any],
    specs: tuple[Any, Any],
    step: Any,
    out_specs: Any,
    donated: tuple[int, ...],
    *others: Any,
) -> jax.stages.Lowered:
    """`arguments` and `specs` are those of the weights and the state. Every device has all of `others`."""
    on_each = devices.on_each(step, (*specs, *[PartitionSpec()] * len(others)), out_specs)
    return jax.jit(on_each, donate_argnums=donated, keep_unused=True).lower(*arguments, *others)


def never_inline(decode: Any, weights: Any, state: Any, inputs: Any, *rest: Any) -> Any:
    """XLA:CPU runs a program of few FLOPs on the calling thread, and it counts none in a custom call.

    The host could then not prepare the next step meanwhile. So this adds a small sum that XLA does count.
    """
    zero = jax.lax.optimization_barrier(jnp.zeros(2048, jnp.int32)).sum(dtype=jnp.int32)
    return decode(weights, state, inputs._make([inputs[0] + zero, *inputs[1:]]), *rest)
