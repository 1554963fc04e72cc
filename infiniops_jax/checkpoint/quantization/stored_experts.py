"""One projection of all of a layer's experts, from the quantised matrix of each."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from infiniops_jax.checkpoint.quantization.matrix import Matrix, ReadRows
from infiniops_jax.checkpoint.quantization.scheme import Readings
from infiniops_jax.checkpoint.quantization.stacked import Stack, comes_from_a_stack, stacked_matrices
from infiniops_jax.checkpoint.quantization.stored import stored_matrix
from infiniops_jax.checkpoint.shards import TensorSlice
from infiniops_jax.checkpoint.tensors import Safetensors
from infiniops_jax.ops._packing import DEFAULT_ZERO


def stored_experts(
    tensors: Safetensors, weight: TensorSlice, stack: Stack, readings: Readings
) -> Matrix | None:
    """`None` if they have plain weights. Writers often skip experts unasked, so the tensors decide that."""
    modules = [weight.name_for(expert).removesuffix(".weight") for expert in range(weight.experts)]
    found: Sequence[Matrix | None]
    if comes_from_a_stack(tensors, weight, stack):
        found = stacked_matrices(tensors, weight, stack, readings)
    else:
        found = [stored_matrix(tensors, name, weight.shape, (*readings, None), False) for name in modules]
    if not (matrices := [each for each in found if each]):
        return None
    kinds = [f"{each.format} with {each.scale_dtype} scales" if each else "not quantised" for each in found]
    for module, kind in zip(modules, kinds, strict=True):
        if kind != kinds[0]:
            raise ValueError(
                f"A layer's experts must be quantised alike, but {modules[0]} is {kinds[0]}, and {module} "
                f"is {kind}."
            )
    order, has_zeros = None, any(each.has_zeros for each in matrices)
    if any(each.order is not None for each in matrices):
        in_order = np.arange(weight.width, dtype=np.int32)
        order = np.stack([in_order if each.order is None else each.order for each in matrices])
    return replace(
        matrices[0],
        has_zeros=has_zeros,
        order=order,
        tensors=frozenset().union(*(each.tensors for each in matrices)),
        open=partial(_ExpertReader, matrices, weight.shape[0], has_zeros),
    )


class _ExpertReader:
    """A `ReadRows` that keeps only the experts of its last block open."""

    def __init__(self, matrices: list[Matrix], rows: int, has_zeros: bool) -> None:
        self._matrices, self._rows, self._has_zeros = matrices, rows, has_zeros
        self._opened: dict[int, ReadRows] = {}

    def __call__(self, indices: np.ndarray) -> Any:
        experts = (indices[:, 0] // self._rows).tolist()
        self._opened = {expert: self._opened[expert] for expert in experts if expert in self._opened}
        blocks = map(self._read, experts, indices % self._rows)
        return jax.tree.map(lambda *arrays: np.stack(arrays), *blocks)

    def _read(self, expert: int, rows: np.ndarray) -> Any:
        if expert not in self._opened:
            self._opened[expert] = self._matrices[expert].open()
        values, scales, zeros = self._opened[expert](rows)
        if self._has_zeros and zeros is None:
            zeros = np.full(scales.shape, DEFAULT_ZERO, np.uint8)
        return values, scales, zeros
