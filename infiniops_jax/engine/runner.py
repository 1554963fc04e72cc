"""Keeps the weights and the KV cache on the devices, and compiles and launches steps."""

import logging
from collections import deque
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from infiniops_jax.engine import steps
from infiniops_jax.engine.batch_inputs import DecodeFeed, Feed, lay_out, pack, unpack
from infiniops_jax.engine.devices import AXIS, Devices
from infiniops_jax.engine.scheduler import Step
from infiniops_jax.engine.shapes import Limits, Shape
from infiniops_jax.models.config import Config
from infiniops_jax.models.llama import Operators, Weights
from infiniops_jax.models.weights import build_angles

_logger = logging.getLogger("infiniops_jax.llama")

_refill = jax.jit(unpack, donate_argnums=0, keep_unused=True)


def _kind_of(step: Step, feed: Feed) -> tuple[Shape, bool]:
    """Its shape, and whether it samples."""
    return step.shape, feed.draws is not None


class Runner:
    """If a step's buffers moved, XLA would record its graph again.

    So each kind of decode step keeps its feed's buffers, and one that repeats sends nothing.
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
        # This copy is queued behind the step. A fetch would begin only once the host saw the step end.
        self._to_host = jax.jit(jnp.copy, out_shardings=devices.sharding().with_memory_kind("pinned_host"))
        self._begin()

    def reset(self) -> None:
        """Forget the cache and the steps in flight."""
        for cache in jax.tree.leaves(self.state.caches):
            cache.delete()  # A traceback may still refer to it.
        self._begin()

    def _begin(self) -> None:
        shape = self._limits.steps_per_report, 2, self._limits.max_rows
        self.state = steps.State([], self._devices.replicate(np.zeros(shape, np.int32)))
        self._pool_pages = 0
        self._feed: Any = None  # Of the last decode step.
        self._kind: Any = None  # Of that step.
        self._idle_feeds: dict[Any, Feed] = {}
        self._unreported = 0
        self._reports: deque[tuple[jax.Array, int]] = deque()  # Each with its number of new steps.
        self._unread: list[tuple[list[int], list[float]]] = []  # Newest first.

    def launch(self, step: Step, pool_pages: int) -> None:
        if self._pool_pages < pool_pages:
            self._grow_caches(pool_pages)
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
        """It unpacks its own feed. A call for that would delay a lone prompt by 0.5 ms."""
        feed = lay_out(step, self._limits.page_size)
        packed = self._packed(feed)
        compiled = self._compiled(_kind_of(step, feed), feed, packed)
        self.state = compiled(self.weights, self.state, packed)

    def _decode(self, step: Step) -> None:
        if not step.repeats:
            self._send(lay_out(step, self._limits.page_size), step)
        compiled = self._compiled(self._kind, self._feed, self._feed)
        self.state, self._feed = compiled(self.weights, self.state, self._feed)

    def _packed(self, feed: Feed) -> Any:
        return self._devices.replicate(pack(feed)) if self._devices.size > 1 else pack(feed)

    def _send(self, feed: Feed, step: Step) -> None:
        """Into the buffers that the last step of its kind had."""
        if self._feed is not None:
            self._idle_feeds[self._kind] = self._feed
        self._kind = _kind_of(step, feed)
        if self._kind in self._idle_feeds:
            self._feed = _refill(self._idle_feeds.pop(self._kind), self._packed(feed))
        else:
            self._feed = jax.tree.map(self._devices.replicate, feed)

    def _compiled(self, kind: tuple[Shape, bool], feed: Feed, sent: Any) -> jax.stages.Compiled:
        key = *kind, self._pool_pages
        if key not in self.compiled:
            name = "decode" if isinstance(feed, DecodeFeed) else "prefill"
            _logger.info("Compiling the %s step (batch %d, tokens %d)", name, kind[0].rows, len(feed.tokens))
            self.compiled[key] = self._jit(feed).lower(self.weights, self.state, sent).compile()
        return self.compiled[key]

    def _jit(self, feed: Feed) -> Any:
        decodes = isinstance(feed, DecodeFeed)
        # JAX's caches may keep the function, so it must not refer to this runner's arrays.
        if decodes:
            step: Any = partial(steps.decode, self._config, self._ops)
        else:
            step = partial(steps.prefill, self._config, self._ops, jax.tree.map(jax.typeof, feed))
        if self._devices.size > 1:
            weights, state = jax.tree.map(lambda array: array.sharding.spec, (self.weights, self.state))
            step = jax.shard_map(
                step,
                mesh=self._devices.mesh,
                in_specs=(weights, state, PartitionSpec()),
                out_specs=(state, PartitionSpec()) if decodes else state,
            )
        return jax.jit(step, donate_argnums=(1, 2) if decodes else 1, keep_unused=True)

    def _grow_caches(self, pages: int) -> None:
        """A layer at a time, so that the old pool and the new are never both whole."""
        config, caches = self._config, self.state.caches
        shape = pages, self._limits.page_size, config.kv_heads * self._devices.size, config.head_size
        sharding = self._devices.sharding(None, None, AXIS)
        if not caches:
            zeros = jax.jit(partial(jnp.zeros, shape, self._cache_dtype), out_shardings=sharding)
            for _ in range(config.layers):
                caches.append((zeros(), zeros()))
        else:
            padding = [(0, pages - self._pool_pages), (0, 0), (0, 0), (0, 0)]
            grow = jax.jit(partial(jnp.pad, pad_width=padding), out_shardings=sharding)
            for layer in range(config.layers):
                caches[layer] = jax.block_until_ready((grow(caches[layer][0]), grow(caches[layer][1])))
            self.compiled.clear()  # They are for the smaller pool.
        # No sequence is longer than the pool, so a long context costs nothing until it is used.
        positions = min(pages * self._limits.page_size, config.context)
        if self.weights.angles is None or len(self.weights.angles) != positions:
            self.weights = self.weights._replace(angles=build_angles(config, positions, self._devices))
        self._pool_pages = pages
