"""Runs a batch on the device, with the host always a few steps ahead of it."""

import logging
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.llama import steps
from infiniops_jax.llama.batching import Batch, bucket, pages_for
from infiniops_jax.llama.config import Config
from infiniops_jax.llama.device import Devices, pick_page_size
from infiniops_jax.llama.model import Cache, Operators, Weights

_logger = logging.getLogger("infiniops_jax.llama")

_report = jax.jit(steps.report, donate_argnums=0, keep_unused=True)


class Engine:
    """Owns the weights, the page pool and the compiled steps."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        devices: Devices,
        implementation: str | None,
        pool_tokens: int | None,
    ) -> None:
        device = devices.first_local
        self._config, self._weights, self._device = config, weights, device
        self._ops = Operators(implementation)
        self.page_size = page_size = pick_page_size(implementation)
        self._compiled: dict[tuple[Any, ...], jax.stages.Compiled] = {}
        self._idle_caches: list[Cache] = []

        on_cpu = device.platform == "cpu"
        self._chunk_tokens = 256 if on_cpu else 2048
        # Waiting for each step before sending the next would leave a GPU idle for a millisecond.
        self._steps_ahead = 1 if on_cpu else 3

        token_bytes = (
            2 * config.layers * config.kv_heads * config.head_size * weights.embedding.dtype.itemsize
        )
        free = devices.free_bytes()
        if pool_tokens is None:
            # The rest is for activations, and on a host for everything else.
            self.pool_tokens = int(free * (0.4 if on_cpu else 0.8)) // (token_bytes * page_size) * page_size
            # Even an unused page costs memory, so the pool starts small. Each growth recompiles.
            self._least_pages = pages_for(2048 if on_cpu else 16384, page_size)
        else:
            self.pool_tokens, self._least_pages = pool_tokens, pages_for(pool_tokens, page_size)
        if not 0 < self.pool_tokens * token_bytes <= free:
            tokens = self.pool_tokens or page_size
            raise MemoryError(
                f"A KV cache of {tokens} tokens needs {tokens * token_bytes / 1e9:.2f} GB, "
                f"and {device} has {free / 1e9:.2f} GB free."
            )

    def run(self, batch: Batch) -> Generator[tuple[list[int], list[float]], None, None]:
        """Yield each step's token and log-probability for every row, until closed or all are full."""
        state = self.new_state(batch)
        chunks = list(batch.chunks(self._chunk_tokens))
        prefills = [self.compiled(steps.prefill, state, chunk) for chunk in chunks]
        decodes_left = max(request.max_new_tokens for request in batch.requests) - 1
        decode = self.compiled(steps.decode, state) if decodes_left else None
        # If a step's buffers moved, XLA would record its graph again. So the loop below allocates
        # nothing: results go round a ring of buffers.
        spares = [self._put(np.zeros((2, batch.rows), np.int32)) for _ in range(self._steps_ahead + 1)]
        reports: deque[jax.Array] = deque()

        def send_report() -> None:
            reports.append(_report(spares.pop(), state.tokens, state.logprobs))
            reports[-1].copy_to_host_async()

        for prefill, chunk in zip(prefills, chunks, strict=True):
            state = prefill(self._weights, state, chunk)
        send_report()
        with suppress(GeneratorExit):
            while reports:
                while decode and decodes_left and spares:
                    state = decode(self._weights, state)
                    decodes_left -= 1
                    send_report()
                spares.append(reports.popleft())
                yield _read(spares[-1])
        # Not after an error, which may have deleted the caches or left itself in them.
        self._idle_caches = state.caches

    def new_state(self, batch: Batch) -> steps.State:
        """The state takes the pool, so a call that overlaps an open stream gets one of its own."""
        caches, self._idle_caches = self._idle_caches, []
        if not caches or len(caches[0][0]) < batch.pages:
            caches.clear()  # Before the larger pool is made.
            pages = min(
                max(bucket(batch.pages), self._least_pages), pages_for(self.pool_tokens, self.page_size)
            )
            shape = pages, self.page_size, self._config.kv_heads, self._config.head_size
            zeros = partial(jnp.zeros, shape, self._weights.embedding.dtype, device=self._device)
            caches = [(zeros(), zeros()) for _ in range(self._config.layers)]
        newest = np.zeros(batch.rows, np.int32), np.zeros(batch.rows, np.float32)
        return steps.State(
            caches, *map(self._put, (batch.block_table, batch.prompt_lengths, batch.final_lengths, *newest))
        )

    def compiled(
        self, step: Callable[..., steps.State], state: steps.State, *inputs: Any
    ) -> jax.stages.Compiled:
        tokens = len(inputs[0].tokens) if inputs else len(state.tokens)
        key = step, tokens, state.block_table.shape, state.caches[0][0].shape
        if key not in self._compiled:
            _logger.info(
                "Compiling the %s step (batch %d, tokens %d)", step.__name__, len(state.tokens), tokens
            )
            jitted = jax.jit(partial(step, self._config, self._ops), donate_argnums=1, keep_unused=True)
            self._compiled[key] = jitted.lower(self._weights, state, *inputs).compile()
        return self._compiled[key]

    def _put(self, array: np.ndarray) -> jax.Array:
        # On CPU, JAX may borrow the array's memory, and a borrowed buffer cannot be donated.
        return jax.device_put(array, self._device, may_alias=False)


def _read(report: jax.Array) -> tuple[list[int], list[float]]:
    tokens, logprob_bits = np.asarray(report)
    return tokens.tolist(), logprob_bits.view(np.float32).tolist()
