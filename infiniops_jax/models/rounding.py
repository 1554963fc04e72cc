"""Quantises new weights for a model that was loaded with `quantization=`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.checkpoint.quantization.packing import QuantizedParameter
from infiniops_jax.checkpoint.shards import Parameter
from infiniops_jax.checkpoint.tensors import RandomTensors
from infiniops_jax.engine.packed_weights import is_packed
from infiniops_jax.engine.weights import require_usable
from infiniops_jax.models.decoder import HEAD, Decoder
from infiniops_jax.models.parameters import Reordered
from infiniops_jax.models.quantized_layout import QuantizedLayout
from infiniops_jax.models.quantized_modules import quantized_matrices


def round_weights(model: Decoder, format: str, dtype: np.dtype, size: int, weights: Any) -> Any:
    """What loading would make of these values. Any other fault is left for the engine to name.

    A plain matrix may have the shape that it has without `quantization=`, or the padded one that it has with.
    """
    padded = model.parameters(size, head=HEAD, quantized=True)
    matrices = quantized_matrices(model, padded, RandomTensors(), dtype, format)  # Only for their format.
    targets = QuantizedLayout(model.config, matrices, size).applied_to(padded)
    plain_at = dict(jax.tree.leaves_with_path(model.parameters(size, head=HEAD)))
    target_at = dict(jax.tree.leaves_with_path(targets))
    target_at |= jax.tree.leaves_with_path(targets, is_leaf=lambda node: isinstance(node, Reordered))

    def convert(path: Any, array: Any, target: Any = None) -> Any:
        target = target or target_at.get(path)
        if not (isinstance(array, jax.Array | np.ndarray) and jnp.issubdtype(array.dtype, jnp.floating)):
            return array
        if isinstance(target, Reordered):
            order: Any = target.order
            return Reordered(convert(path, array, target.weight), order.values)
        is_quantized = isinstance(target, QuantizedParameter)
        layout = target.layout if is_quantized else target
        if not isinstance(layout, Parameter) or (not is_quantized and array.shape == layout.shape):
            return array
        require_usable(name := f"weights{jax.tree_util.keystr(path)}", array)
        if array.shape not in (shapes := (plain_at.get(path, layout).shape, layout.shape)):
            raise ValueError(f"`{name}` must have the shape {list(shapes[0])}, got {list(array.shape)}.")
        if (change := _change_of_shape(layout)) != (array.shape, array.shape):
            array = _refitted(array, *change)
        return target.rounded(array) if is_quantized else array

    with jax.set_mesh(None):  # A trainer's mesh may have other devices than these arrays.
        return jax.tree.map_with_path(convert, weights, is_leaf=is_packed)


def _change_of_shape(layout: Parameter) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape of its values alone, and that with the layout's padded rows."""
    join = Parameter.stacked if layout.is_stacked else Parameter.concatenated
    values, rows_end = join(*layout.slices).shape, layout.row_axis + 1
    return values, (*layout.shape[:rows_end], *values[rows_end:])


@partial(jax.jit, static_argnums=(1, 2))
def _refitted(array: jax.Array, values: tuple[int, ...], shape: tuple[int, ...]) -> jax.Array:
    if array.ndim < len(shape):  # Gate and up, one under the other.
        array = array.reshape(*values[:-2], -1, values[-1])
    array = array[tuple(map(slice, values))]
    return jnp.pad(array, [(0, new - old) for new, old in zip(shape, values, strict=True)])
