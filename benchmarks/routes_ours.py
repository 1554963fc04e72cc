"""The experts that one of our models picks for each token."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.llama import LLM, PackedKV


@dataclass
class _RecordingOperators:
    operators: Any
    ids: list[jax.Array] = field(default_factory=list)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.operators, name)

    def topk_softmax(self, *arguments: Any, **options: Any) -> tuple[jax.Array, jax.Array]:
        weights, ids = self.operators.topk_softmax(*arguments, **options)
        self.ids.append(ids)
        return weights, ids


def routes(llm: LLM, sequences: np.ndarray) -> np.ndarray:
    """It runs without `jit`, so that the layers share their compiled operators."""
    model: Any = llm.model
    recorder, (count, length) = _RecordingOperators(model.ops), sequences.shape
    tokens, positions = (
        jnp.array(sequences.ravel(), "int32"),
        jnp.array(np.tile(np.arange(length), count), "int32"),
    )
    kv = PackedKV(model, length * np.arange(count + 1, dtype=np.int32), length)
    replace(model, ops=recorder).forward(llm.weights, tokens, positions, kv)
    return np.reshape(jax.device_get(recorder.ids), (len(recorder.ids), count, length, -1))
