"""The engine's options, checked, and the engine that they give for a model."""

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax.sharding import PartitionSpec

from infiniops_jax.engine import kv_cache
from infiniops_jax.engine.core import Engine
from infiniops_jax.engine.devices import AXIS, Devices, check_implementation, pick_page_size
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.pool import pages_for
from infiniops_jax.engine.probe import probe
from infiniops_jax.engine.protocol import Model, check_members
from infiniops_jax.engine.runner import Runner
from infiniops_jax.engine.shapes import Limits
from infiniops_jax.engine.sizing import StepMemory, choose_limits, default_limits
from infiniops_jax.engine.steps import StepFunctions
from infiniops_jax.engine.weights import PlacedWeights
from infiniops_jax.llama.checks import require_choice, require_count
from infiniops_jax.ops import _fp8


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The options of `LLM` that do not concern loading."""

    max_model_len: int | None = None
    tensor_parallel_size: int = 1
    kv_cache_tokens: int | None = None
    kv_cache_dtype: str = "auto"
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    prefix_caching: bool = True
    logprobs_mode: str = "raw_logprobs"
    implementation: str | None = None

    def __post_init__(self) -> None:
        require_choice("kv_cache_dtype", self.kv_cache_dtype, ("auto", *_fp8.FORMATS, "float16", "bfloat16"))
        require_choice("logprobs_mode", self.logprobs_mode, ("raw_logprobs", "processed_logprobs"))
        require_count("tensor_parallel_size", self.tensor_parallel_size, least=1)
        least = {"max_model_len": 2, "kv_cache_tokens": 2, "max_num_seqs": 1, "max_num_batched_tokens": 1}
        for name, count in least.items():
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least=count)
        rows, tokens = self.max_num_seqs, self.max_num_batched_tokens
        if rows and tokens and tokens < rows:
            raise ValueError(
                f"`max_num_batched_tokens` must be at least `max_num_seqs`, which is {rows}, got {tokens}."
            )
        if self.implementation == "flash_attn" and self.kv_cache_dtype in _fp8.FORMATS:
            raise ValueError(
                f"With flash_attn, `kv_cache_dtype` must be 'auto', got {self.kv_cache_dtype!r}."
            )
        check_implementation(self.implementation)

    @property
    def processed_logprobs(self) -> bool:
        return self.logprobs_mode == "processed_logprobs"

    def context_within(self, context_length: int) -> int:
        """The most tokens of a request, for a model that has this context."""
        if self.max_model_len is not None and self.max_model_len > context_length:
            raise ValueError(
                f"`max_model_len` must be at most the model's context of {context_length}, "
                f"got {self.max_model_len}."
            )
        return int(self.max_model_len or context_length)


def build_engine(
    model: Model, weights: Any, devices: Devices, options: EngineOptions
) -> tuple[Engine, Runner, Limits, int]:
    """The last is how many tokens the KV cache may hold."""
    local_model, specs = _sharded(model, weights, devices.size)
    placed = PlacedWeights(weights, specs, devices)
    layout = probe(local_model, placed, devices)
    if (name := options.kv_cache_dtype) != "auto":
        layout = replace(layout, dtypes=(jnp.dtype(_fp8.FORMATS.get(name, name)),) * len(layout.layers))

    page_size = pick_page_size(options.implementation)
    memory = StepMemory.of(placed.local_shapes(), model.vocab_size, devices)
    limits = choose_limits(
        default_limits(options.implementation, layout, devices, page_size),
        options.max_num_seqs,
        options.max_num_batched_tokens,
        memory,
        pool_bytes=options.kv_cache_tokens and options.kv_cache_tokens * layout.token_bytes,
    )
    limits = replace(limits, max_length=options.context_within(model.context_length))
    reserved = memory.step_bytes(limits)
    if not (options.max_num_seqs or options.max_num_batched_tokens):
        reserved = min(reserved, memory.default_share)  # The sizes have shrunk, and the estimate is generous.
    most_tokens = kv_cache.pool_tokens(options.kv_cache_tokens, layout, devices, page_size, reserved)
    # Even an unused page costs memory, so the default pool starts small.
    least_tokens = most_tokens if options.kv_cache_tokens else limits.least_pool_tokens
    steps = StepFunctions(local_model, placed.tree, layout, Operators(options.implementation))
    runner = Runner(steps, placed, devices, limits, options.processed_logprobs)
    pages = pages_for(least_tokens, page_size), pages_for(most_tokens, page_size)
    return Engine(runner, limits, *pages, options.prefix_caching), runner, limits, most_tokens


def _sharded(model: Any, weights: Any, size: int) -> tuple[Model, Any]:
    if size == 1:
        return model, PartitionSpec()
    if not hasattr(model, "shard"):
        raise ValueError(
            f"`tensor_parallel_size={size}` needs a model with a `shard` method, "
            f"and {type(model).__name__} has none."
        )
    local_model, specs = model.shard(weights, size, AXIS)
    check_members(local_model)
    return local_model, specs
