"""Llama and Qwen3 on the public operators."""

from infiniops_jax.llama.completion import Result
from infiniops_jax.llama.llm import LLM, GenerationError

__all__ = ["LLM", "GenerationError", "Result"]
