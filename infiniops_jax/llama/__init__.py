"""Llama and Qwen3 on the public operators."""

from infiniops_jax.llama.llm import LLM, Result

__all__ = ["LLM", "Result"]
