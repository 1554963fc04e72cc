"""Chooses how many rows and tokens a step may have, from the device, its memory and the caller's options."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from infiniops_jax import providers
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.expert_calls import ExpertCall
from infiniops_jax.engine.kv_cache import CacheLayout
from infiniops_jax.engine.shapes import Limits

_FEWEST_ROWS = 32


class StepMemory(NamedTuple):
    """An estimate of the memory that a step takes on each device, and what there is of it."""

    token_bytes: int
    logit_bytes: int  # Of one row.
    free_bytes: int  # The same in every process, so that they choose the same limits.

    @classmethod
    def of(
        cls,
        weight_shapes: Sequence[tuple[int, ...]],
        experts: Sequence[ExpertCall],
        vocab_size: int,
        devices: Devices,
    ) -> Self:
        matrices = [shape for shape in weight_shapes if len(shape) > 1]
        widest = max((size for shape in matrices for size in shape if size != vocab_size), default=0)
        free = int(devices.from_process_0(np.array([devices.free_bytes()], np.int64))[0])
        activations = 2 * 4 * widest  # Two that are as wide as any weight, in float32.
        workspace = max((call.token_bytes for call in experts), default=0)
        return cls(activations + workspace, 4 * vocab_size, free)

    @property
    def default_share(self) -> int:
        """The most that a step of the default sizes takes from a pool of the default size."""
        return self.free_bytes // 5

    def row_bytes(self, limits: Limits) -> int:
        """A decode step's logits, another step's, and the sampler's counts. Each draft has logits too."""
        return (3 + 2 * limits.max_drafts) * limits.max_rows * self.logit_bytes

    def step_bytes(self, limits: Limits) -> int:
        """Prompts are scored once the activations have been freed."""
        tokens = max(limits.max_tokens, limits.max_rows * (1 + limits.max_drafts))
        passing = max(tokens * self.token_bytes, limits.scored_tokens * self.logit_bytes)
        return passing + self.row_bytes(limits)


def default_limits(
    implementation: str | None, layout: CacheLayout, devices: Devices, page_size: int
) -> Limits:
    if devices.on_cpu:
        return Limits.of_cpu(page_size)
    has_kernels = implementation in (None, "cuda") and devices.first_local.platform == "gpu"
    if has_kernels and not providers.CUDA.missing and np.float32 not in layout.dtypes:
        return Limits.of_cuda_kernels(page_size)
    return Limits.of_accelerator(page_size)


def choose_limits(
    defaults: Limits, rows: int | None, tokens: int | None, memory: StepMemory, pool_bytes: int | None
) -> Limits:
    """With the caller's `rows` and `tokens`. The defaults shrink until a step fits beside the pool."""
    spare = memory.free_bytes - pool_bytes if pool_bytes else memory.default_share
    least = Limits.of_accelerator(defaults.page_size)
    while memory.step_bytes(defaults) > spare and defaults.max_tokens > least.max_tokens:
        defaults = replace(defaults, max_tokens=defaults.max_tokens // 2)
    if memory.step_bytes(defaults) > spare:
        defaults = replace(defaults, max_rows=min(defaults.max_rows, least.max_rows))
    while 2 * memory.row_bytes(defaults) > spare and defaults.max_rows > _FEWEST_ROWS:
        defaults = replace(defaults, max_rows=defaults.max_rows // 2)

    max_rows = int(rows or min(defaults.max_rows, tokens or defaults.max_rows))
    limits = replace(
        defaults, max_rows=max_rows, max_tokens=int(tokens or max(defaults.max_tokens, max_rows))
    )
    if (rows or tokens) and (needed := memory.step_bytes(limits)) > memory.free_bytes:
        raise MemoryError(
            f"A step with `max_num_seqs={limits.max_rows}` and `max_num_batched_tokens={limits.max_tokens}` "
            f"needs about {needed / 1e9:.2f} GB, and the device has {memory.free_bytes / 1e9:.2f} GB free."
        )
    return limits
