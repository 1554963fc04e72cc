"""What the engine must know about the `QuantizedWeight`s among a model's weights."""

from dataclasses import replace
from typing import Any

import jax
from jax.sharding import PartitionSpec

from infiniops_jax import QuantizedWeight
from infiniops_jax.ops._packing import CHUNK_COLUMNS, OCTET_ROWS, group_size_of


def is_packed(node: Any) -> bool:
    return isinstance(node, QuantizedWeight)


def is_quantized(weights: Any) -> bool:
    return any(map(is_packed, jax.tree.leaves(weights, is_packed)))


def packed_leaves(weights: Any) -> list[bool]:
    """For each leaf, whether it belongs to a `QuantizedWeight`."""
    return [is_packed(node) for node in jax.tree.leaves(weights, is_packed) for _ in jax.tree.leaves(node)]


def fit_specs(weights: Any, specs: Any, size: int) -> Any:
    """`specs` has one for each leaf. Those of a `QuantizedWeight` are for the matrix that it stands for."""

    def fit(path: Any, weight: Any, own: Any) -> Any:
        if not is_packed(weight):
            return own
        (rows, columns), groups = weight.shape[-2:], weight.scales.shape[-2]
        group_size = CHUNK_COLUMNS if groups == 1 else group_size_of(columns, groups) or columns
        axes = zip(own.values[weight.ndim - 2 :], (rows, columns), (OCTET_ROWS, group_size), strict=False)
        for axis_name, length, multiple in axes:
            if axis_name and length % (size * multiple):
                raise ValueError(
                    f"`weights{jax.tree_util.keystr(path)}` is {weight}, and cannot be sharded over {size} "
                    f"devices: each must get a multiple of {multiple} of an axis of {length}."
                )
        # Where a row has one scale, every device that shares the row needs it.
        return replace(own, scales=PartitionSpec(*own.scales[: weight.ndim - 1])) if groups == 1 else own

    return jax.tree.map_with_path(fit, weights, specs, is_leaf=is_packed)
