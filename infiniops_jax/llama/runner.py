"""Keeps the weights and the KV cache on the devices, and compiles and launches steps."""

import logging
from collections import deque
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from infiniops_jax.llama import steps
from infiniops_jax.llama.config import Config
from infiniops_jax.llama.device import AXIS, Devices
from infiniops_jax.llama.feeds import DecodeFeed, PrefillFeed, lay_out
from infiniops_jax.llama.model import Operators, Weights
from infiniops_jax.llama.scheduler import Step
from infiniops_jax.llama.shapes import Limits

_logger = logging.getLogger("infiniops_jax.llama")

_report = jax.jit(steps.report, donate_argnums=0, keep_unused=True)


class Runner:
    """If a step's buffers moved, XLA would record its graph again.

    So a step that repeats allocates nothing: its feed stays on the device, and results go round a ring.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        devices: Devices,
        implementation: str | None,
        cache_dtype: np.dtype,
        limits: Limits,
    ) -> None:
        """`config` has one device's heads."""
        self._config, self.weights, self._devices, self._limits = config, weights, devices, limits
        self._ops = Operators(implementation, AXIS if devices.size > 1 else None)
        self._cache_dtype = cache_dtype
        self.compiled: dict[tuple[Any, ...], jax.stages.Compiled] = {}
        self._begin()

    def reset(self) -> None:
        """Forget the cache and the steps in flight."""
        for cache in jax.tree.leaves(self.state.caches):
            cache.delete()  # A traceback may still refer to it.
        self._begin()

    def _begin(self) -> None:
        blank = partial(self._devices.replicate, np.zeros((2, self._limits.max_rows), np.int32))
        self.state = steps.State([], blank())
        self._feed: Any = None
        self._reports: deque[jax.Array] = deque()
        self._spares = [blank() for _ in range(self._limits.steps_in_flight)]

    def launch(self, step: Step, pool_pages: int) -> None:
        if not self.state.caches or len(self.state.caches[0][0]) < pool_pages:
            self._grow_caches(pool_pages)
        if not step.repeats:
            self._feed = jax.tree.map(self._devices.replicate, lay_out(step, self._limits.page_size))
        key = step.shape, pool_pages, self._feed.draws is not None
        if key not in self.compiled:
            kind, tokens = (
                ("prefill", step.shape.tokens) if step.shape.tokens else ("decode", step.shape.rows)
            )
            _logger.info("Compiling the %s step (batch %d, tokens %d)", kind, step.shape.rows, tokens)
            self.compiled[key] = self._compile(self._feed)
        results = self.compiled[key](self.weights, self.state, self._feed)
        self.state, self._feed = (results, None) if step.shape.tokens else results
        self._reports.append(_report(self._spares.pop(), self.state.newest))
        self._reports[-1].copy_to_host_async()

    def read(self) -> tuple[list[int], list[float]]:
        """Wait for the oldest step that is unread. Gives each row's token and log-probability."""
        self._spares.append(self._reports.popleft())
        tokens, logprob_bits = np.asarray(self._spares[-1])
        return tokens.tolist(), logprob_bits.view(np.float32).tolist()

    def _compile(self, feed: DecodeFeed | PrefillFeed) -> jax.stages.Compiled:
        decodes = isinstance(feed, DecodeFeed)
        step: Any = partial(steps.decode if decodes else steps.prefill, self._config, self._ops)
        if self._devices.size > 1:
            weights, state = jax.tree.map(lambda array: array.sharding.spec, (self.weights, self.state))
            step = jax.shard_map(
                step,
                mesh=self._devices.mesh,
                in_specs=(weights, state, PartitionSpec()),
                out_specs=(state, PartitionSpec()) if decodes else state,
            )
        jitted = jax.jit(step, donate_argnums=(1, 2) if decodes else 1, keep_unused=True)
        return jitted.lower(self.weights, self.state, feed).compile()

    def _grow_caches(self, pages: int) -> None:
        """A layer at a time, so that the old pool and the new are never both whole."""
        config, caches = self._config, self.state.caches
        shape = pages, self._limits.page_size, config.kv_heads * self._devices.size, config.head_size
        sharding = self._devices.sharding(None, None, AXIS)
        if not caches:
            zeros = jax.jit(partial(jnp.zeros, shape, self._cache_dtype), out_shardings=sharding)
            caches += [(zeros(), zeros()) for _ in range(config.layers)]
            return
        padding = [(0, pages - len(caches[0][0])), (0, 0), (0, 0), (0, 0)]
        grow = jax.jit(partial(jnp.pad, pad_width=padding), out_shardings=sharding)
        for layer in range(config.layers):
            caches[layer] = jax.block_until_ready((grow(caches[layer][0]), grow(caches[layer][1])))
        # No step comes back to a smaller pool.
        self.compiled.clear()
