"""The engine's options, checked, and the engine that they give for a model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from jax.sharding import PartitionSpec

from infiniops_jax.engine import kv_cache
from infiniops_jax.engine.core import Engine
from infiniops_jax.engine.devices import AXIS, Devices, check_implementation, pick_page_size
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.pool import pages_for
from infiniops_jax.engine.probe import probe
from infiniops_jax.engine.programs import StepPrograms
from infiniops_jax.engine.protocol import Model, check_members
from infiniops_jax.engine.runner import Runner
from infiniops_jax.engine.scheduler import Scheduler
from infiniops_jax.engine.shapes import Limits
from infiniops_jax.engine.sizing import StepMemory, choose_limits, default_limits
from infiniops_jax.engine.speculation.runner import SpeculativeRunner
from infiniops_jax.engine.speculation.scheduler import SpeculativeScheduler
from infiniops_jax.engine.speculation.setup import Drafted, Speculation, with_draft, with_ngrams
from infiniops_jax.engine.steps import StepFunctions
from infiniops_jax.engine.weights import PlacedWeights
from infiniops_jax.llama.checks import require_choice, require_count
from infiniops_jax.llama.speculative_config import SpeculativeConfig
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
    speculative_config: Mapping[str, Any] | None = None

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

    @cached_property
    def drafting(self) -> SpeculativeConfig | None:
        return None if self.speculative_config is None else SpeculativeConfig.of(self.speculative_config)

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
    model: Model, weights: Any, devices: Devices, options: EngineOptions, draft: tuple[Any, Any, bool] | None
) -> tuple[Engine, Runner, Limits, int]:
    """`draft` has the arguments of `with_draft`. The last result is how many tokens the KV cache may hold."""
    local_model, specs = _sharded(model, weights, devices.size)
    placed = PlacedWeights(weights, specs, devices)
    cache_dtype = None if (name := options.kv_cache_dtype) == "auto" else _fp8.FORMATS.get(name, name)
    layout, experts = probe(local_model, placed, devices)
    steps = StepFunctions(
        local_model, placed.tree, layout.stored_as(cache_dtype), Operators(options.implementation)
    )
    speculation = None
    if config := options.drafting:
        target = Drafted(steps, placed, devices, cache_dtype, experts)
        lookup = config.prompt_lookup_min, config.prompt_lookup_max
        speculation = with_draft(target, *draft) if draft else with_ngrams(target, *lookup)

    memory = StepMemory.of(placed.local_shapes(), experts, local_model.vocab_size, devices)
    limits, least_tokens, most_tokens = _sizes(steps, memory, devices, options, speculation)
    least, most = (
        pages_for(each, limits.page_size) + limits.spare_pages for each in (least_tokens, most_tokens)
    )
    parts, is_processed = (steps, placed, devices, limits), options.processed_logprobs
    runner = (
        SpeculativeRunner(*parts, is_processed, speculation)
        if speculation
        else Runner(*parts, StepPrograms(*parts, is_processed))
    )
    scheduler: Any = Scheduler
    if config and speculation:
        costs = speculation.costs if config.adaptive else None
        scheduler = partial(SpeculativeScheduler, speculation.drafter, costs)
    return Engine(runner, limits, least, most, options.prefix_caching, scheduler), runner, limits, most_tokens


def _sizes(
    steps: StepFunctions,
    memory: StepMemory,
    devices: Devices,
    options: EngineOptions,
    speculation: Speculation | None,
) -> tuple[Limits, int, int]:
    """With the tokens that the pool holds at first, and at most."""
    page_size = pick_page_size(options.implementation)
    layout = steps.layout.joined(speculation.drafter.layouts if speculation else ())
    defaults = default_limits(options.implementation, steps.layout, devices, page_size)
    limits = choose_limits(
        replace(defaults, max_drafts=options.drafting.num_speculative_tokens if options.drafting else 0),
        options.max_num_seqs,
        options.max_num_batched_tokens,
        memory,
        pool_bytes=options.kv_cache_tokens and options.kv_cache_tokens * layout.token_bytes,
    )
    limits = replace(limits, max_length=options.context_within(steps.model.context_length))
    reserved = memory.step_bytes(limits)
    if not (options.max_num_seqs or options.max_num_batched_tokens):
        reserved = min(reserved, memory.default_share)  # The sizes have shrunk, and the estimate is generous.
    most_tokens = kv_cache.pool_tokens(options.kv_cache_tokens, layout, devices, page_size, reserved)
    # Even an unused page costs memory, so the default pool starts small.
    return limits, most_tokens if options.kv_cache_tokens else limits.least_pool_tokens, most_tokens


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
