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
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors, random_keys, row_keys, uniform
from infiniops_jax.ops._packing import DEFAULT_ZERO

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
            keys, bound = _open_keys(weight), _bound(weight)
            return lambda indices: (*keys(indices), np.full(indices.shape[:-1], bound, np.float32))

        def read(indices: np.ndarray) -> np.ndarray:
            # An expert's are consecutive, but for repeats of the last.
            block = np.zeros((*indices.shape, weight.width), stored_dtype)
            for place in np.ndindex(indices.shape[:-1]):
                rows = indices[place]
                expert, first = divmod(int(rows[0]), weight.shape[0])
                tensors.find_floats(weight, expert).read_into(
                    block[place][: rows[-1] + 1 - rows[0]], first, 0
                )
            return block

        return read

    if isinstance(tensors, Safetensors):  # Any refusal comes before the long read.
        dtypes = {tensors.find_floats(weight, expert).dtype for expert in range(weight.experts or 1)}
        stored_dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
    return Matrix(
        format=format,
        group_size=size,
        scale_dtype=_scale_dtype(format, dtype),
        activations="fp8" if format == "fp8" else None,
        tensors=frozenset(weight.names if isinstance(tensors, Safetensors) else ()),
        open=open_module,
        decode=_Round(format, size, dtype),
    )


@dataclass(frozen=True)
class _Draw:
    """Decodes the keys of rows and columns into random values."""

    format: str

    def __call__(self, block: Any, columns: int) -> Parts:
        rows, column_keys, scales, zeros = block
        values = uniform(rows, column_keys, _LARGEST[self.format])
        if self.format == "fp8":
            return values.astype(jnp.float8_e4m3fn), scales, zeros
        return (jnp.round(values) + DEFAULT_ZERO).astype(jnp.uint8), scales, zeros


def random_matrix(weight: TensorSlice, scheme: Scheme, dtype: np.dtype) -> Matrix:
    """It has the spread of a random plain weight, and costs a step what a real one of this scheme does."""
    groups, scale_dtype = ceil_div(weight.width, scheme.group_size), _scale_dtype(scheme.format, dtype)

    def open_module() -> ReadRows:
        keys, scale = _open_keys(weight), _bound(weight) / _LARGEST[scheme.format]

        def read(indices: np.ndarray) -> Any:
            scales = np.full((*indices.shape, groups), np.array(scale, scale_dtype))
            zeros = None if scheme.is_symmetric else np.full(scales.shape, DEFAULT_ZERO, np.uint8)
            return *keys(indices), scales, zeros

        return read

    order = None
    if scheme.is_reordered and groups > 1:
        # Modules that share an input share its order, as in a real checkpoint.
        columns = np.tile(np.arange(weight.width, dtype=np.int32), (*weight.expert_axis, 1))
        order = np.random.default_rng(0).permuted(columns, axis=-1)
    return Matrix(
        format=scheme.format,
        group_size=scheme.group_size if groups > 1 else None,
        scale_dtype=scale_dtype,
        has_zeros=not scheme.is_symmetric,
        activations=scheme.activations,
        order=order,
        open=open_module,
        decode=_Draw(scheme.format),
    )


def _open_keys(weight: TensorSlice) -> ReadRows:
    """It reads the keys of the rows, and those of the columns."""
    rows, columns = row_keys(weight).ravel(), random_keys("columns", weight.width)
    return lambda indices: (rows[indices], np.tile(columns, (*indices.shape[:-1], 1)))


def _bound(weight: TensorSlice) -> float:
    return (3 / weight.width) ** 0.5


def _scale_dtype(format: str, dtype: np.dtype) -> np.dtype:
    return dtype if format == "int4" else np.dtype(np.float32)
