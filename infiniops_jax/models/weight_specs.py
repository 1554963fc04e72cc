"""Compares weights with the parameters that describe them, and gives each array its `PartitionSpec`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from infiniops_jax.checkpoint.quantization.packing import COLUMN_MULTIPLE
from infiniops_jax.checkpoint.shards import Parameter
from infiniops_jax.engine.packed_weights import is_packed, is_quantized
from infiniops_jax.models.parameters import Linear, Reordered, SplitGateUp, split


def weight_specs(describe: Callable[[bool], Any], weights: Any, size: int, axis_name: str) -> Any:
    """`describe` gives the parameters for `size` devices, with or without the padding for quantising."""
    for quantized in (False, True) if is_quantized(weights) else (False,):
        parameters = _shaped_like(describe(quantized), weights, size)
        if not (fault := mismatch(parameters, weights)):
            return jax.tree.map(lambda each: _spec(each, axis_name), parameters)
    raise ValueError(
        f"These weights are not laid out for `tensor_parallel_size={size}`: {fault}. Load them with "
        f"`LLM(folder, tensor_parallel_size={size})`, after `save_pretrained(folder)` if they have changed."
    )


def _spec(parameter: Parameter, axis_name: str) -> PartitionSpec:
    return PartitionSpec() if parameter.axis is None else PartitionSpec(*[None] * parameter.axis, axis_name)


def _shaped_like(parameters: Any, weights: Any, size: int) -> Any:
    """The parameters with the splits and the orders that quantised weights have."""
    if isinstance(weights, SplitGateUp) and isinstance(parameters, Linear):
        parameters = split(parameters)
    if isinstance(weights, Reordered) and isinstance(parameters, Parameter):
        matrix: Any = (
            parameters.sharded(1, size, COLUMN_MULTIPLE) if parameters.shards_columns else parameters
        )
        order: Any = Parameter(
            (),
            (*matrix.slices[0].expert_axis, matrix.shape[-1]),
            axis=0 if parameters.shards_columns else None,
        )
        return Reordered(matrix, order)
    if not (isinstance(parameters, tuple | list) and type(weights) is type(parameters)):
        return parameters
    parts = [_shaped_like(*pair, size) for pair in zip(parameters, weights, strict=False)]
    return [*parts, *parameters[len(parts) :]] if isinstance(parameters, list) else type(parameters)(*parts)


def mismatch(parameters: Any, weights: Any) -> str | None:
    expected, given = (
        {
            f"weights{jax.tree_util.keystr(path)}": leaf
            for path, leaf in jax.tree.leaves_with_path(tree, is_packed)
        }
        for tree in (parameters, weights)
    )
    for name, parameter in expected.items():
        if name not in given:
            return f"they lack `{name}`"
        if (shape := np.shape(given[name])) != parameter.shape:
            return f"`{name}` must have the shape {list(parameter.shape)}, got {list(shape)}"
    return next((f"they also have `{name}`" for name in given if name not in expected), None)
