"""Quantised modules that no file holds: a plain weight rounded as it loads, and a random one."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import infiniops_jax as ops
from infiniops_jax.checkpoint.quantization.matrix import Matrix, Parts, ReadRows, ceil_div
from infiniops_jax.checkpoint.quantization.scheme import Scheme
from infiniops_jax.checkpoint.shards import TensorSlice
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors, random_keys, uniform

_LARGEST = {"int4": 7.49, "fp8": 448.0}  # Random int4 values leave out -8, so that their mean is 0.


@dataclass(frozen=True)
class _Round:
    """Decodes rows of floats, or the keys of random ones, by quantising them."""

    format: str
    group_size: int | None
    dtype: np.dtype

    def __call__(self, block: Any, columns: int) -> Parts:
        floats = uniform(*block) if isinstance(block, tuple) else block
        # Without the barrier, XLA may skip the rounding to the model's dtype.
        floats = jax.lax.optimization_barrier(floats.astype(self.dtype))
        return ops.quantize(floats, self.format, group_size=self.group_size).parts()


def rounded_matrix(
    tensors: Safetensors | RandomTensors, weight: TensorSlice, format: str, group_size: int, dtype: np.dtype
) -> Matrix:
    """What `quantize` makes of the whole tensor in `dtype`, so it is the same however it is sharded."""
    size = group_size if format == "int4" and group_size < weight.width else None

    def open_module() -> ReadRows:
        if isinstance(tensors, RandomTensors):
            rows, columns, bound = _keys_and_bound(weight)
            return lambda indices: (rows[indices], columns, np.float32(bound))
        stored = tensors.find_floats(weight)

        def read(indices: np.ndarray) -> np.ndarray:
            # They are consecutive, but for repeats of the last.
            block = np.zeros((len(indices), weight.width), stored.dtype)
            stored.read_into(block[: indices[-1] + 1 - indices[0]], int(indices[0]), 0)
            return block

        return read

    if isinstance(tensors, Safetensors):
        tensors.find_floats(weight)  # Any refusal comes before the long read.
    return Matrix(
        format=format,
        group_size=size,
        scale_dtype=_scale_dtype(format, dtype),
        activations="fp8" if format == "fp8" else None,
        tensors=frozenset([weight.name]),
        open=open_module,
        decode=_Round(format, size, dtype),
    )


@dataclass(frozen=True)
class _Draw:
    """Decodes the keys of rows and columns into random values."""

    format: str

    def __call__(self, block: Any, columns: int) -> Parts:
        row_keys, column_keys, scales, zeros = block
        values = uniform(row_keys, column_keys, _LARGEST[self.format])
        if self.format == "fp8":
            return values.astype(jnp.float8_e4m3fn), scales, zeros
        return (jnp.round(values) + 8).astype(jnp.uint8), scales, zeros


def random_matrix(weight: TensorSlice, scheme: Scheme, dtype: np.dtype) -> Matrix:
    """It has the spread of a random plain weight, and costs a step what a real one of this scheme does."""
    groups, scale_dtype = ceil_div(weight.width, scheme.group_size), _scale_dtype(scheme.format, dtype)

    def open_module() -> ReadRows:
        rows, columns, bound = _keys_and_bound(weight)

        def read(indices: np.ndarray) -> Any:
            scales = np.full((len(indices), groups), bound / _LARGEST[scheme.format], scale_dtype)
            zeros = None if scheme.is_symmetric else np.full(scales.shape, 8, np.uint8)
            return rows[indices], columns, scales, zeros

        return read

    is_reordered = scheme.is_reordered and groups > 1
    return Matrix(
        format=scheme.format,
        group_size=scheme.group_size if groups > 1 else None,
        scale_dtype=scale_dtype,
        has_zeros=not scheme.is_symmetric,
        activations=scheme.activations,
        # Modules that share an input share its order, as in a real checkpoint.
        order=np.random.default_rng(0).permutation(weight.width).astype(np.int32) if is_reordered else None,
        open=open_module,
        decode=_Draw(scheme.format),
    )


def _keys_and_bound(weight: TensorSlice) -> tuple[np.ndarray, np.ndarray, float]:
    rows, columns = weight.shape
    return random_keys(weight.name, rows), random_keys("columns", columns), (3 / columns) ** 0.5


def _scale_dtype(format: str, dtype: np.dtype) -> np.dtype:
    return dtype if format == "int4" else np.dtype(np.float32)
