"""Language models on the public operators: the built-in families, and any JAX model of your own."""

from infiniops_jax.engine.packed_kv import PackedKV
from infiniops_jax.engine.protocol import KVLayer
from infiniops_jax.llama.handles import CompletedRequests, RequestHandle
from infiniops_jax.llama.llm import LLM
from infiniops_jax.llama.prompts import Chat
from infiniops_jax.llama.results import GenerationError, PromptError, Result, Stats, Update
from infiniops_jax.llama.sampling_params import SamplingParams

__all__ = [
    "LLM",
    "Chat",
    "CompletedRequests",
    "GenerationError",
    "KVLayer",
    "PackedKV",
    "PromptError",
    "RequestHandle",
    "Result",
    "SamplingParams",
    "Stats",
    "Update",
]
