"""The private operator that `gemm` calls for a `QuantizedWeight`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax._primitive import Axes, Batch, Example, ExampleData, Operator, read, row_axes, sharded
from infiniops_jax._primitive.checkpointing import Dot, checkpoint_as_dot
from infiniops_jax.ops import _packing
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._indexing import in_range
from infiniops_jax.ops._packing import CELL_WORDS, CHUNK_COLUMNS, OCTET_ROWS
from infiniops_jax.ops._product import product_on_shard, scale_and_add
from infiniops_jax.ops.quantized_weight import QuantizedWeight


def quantized_gemm(
    a: jax.Array, b: QuantizedWeight, c: jax.Array | None, layer: jax.Array | None, **options: Any
) -> jax.Array:
    """`gemm` on checked arguments. The operator itself takes one matrix, in whole octets and chunks."""
    more_rows, more_columns = b.padding
    if more_columns:
        a = _packing.pad_end(read(a), more_columns)
    if more_rows and c is not None and c.shape[-1:] == b.shape[-2:-1]:
        c = _packing.pad_end(read(c), more_rows)
    is_batched = b.ndim > 2 + (layer is not None)
    y = (_on_each_matrix if is_batched else _on_one_matrix)(
        a, b.values, b.scales, c, layer, rounds_activations=b.activations == "fp8", **options
    )
    return y[..., :-more_rows] if more_rows else y


def _on_one_matrix(
    a: jax.Array,
    values: jax.Array,
    scales: jax.Array,
    c: jax.Array | None,
    layer: jax.Array | None,
    implementation: str | None,
    **options: Any,
) -> jax.Array:
    operands = {"a": a, "values": values, "scales": scales, "c": c, "layer": layer}
    return _OPERATOR(implementation, operands, **options)[0]


def _on_each_matrix(
    a: jax.Array,
    values: jax.Array,
    scales: jax.Array,
    c: jax.Array | None,
    layer: jax.Array | None,
    **options: Any,
) -> jax.Array:
    """A loop that picks each matrix of a batch as a layer, so that none is copied."""
    a, values, scales, c = map(read, (a, values, scales, c))
    count, shape = math.prod(a.shape[:-2]), (*a.shape[:-1], values.shape[-3] * OCTET_ROWS)
    layers = jnp.arange(count, dtype=jnp.int32)
    if layer is not None:
        layers = jnp.where(in_range(layer, len(values)), layer * count + layers, -1)
    values, scales = (jax.lax.collapse(leaf, 0, leaf.ndim - 3) for leaf in (values, scales))
    members: dict[str, Any] = {"a": a.reshape(count, *a.shape[-2:]), "c": None, "layer": layers}
    if c is not None:
        matrix = (1, 1, *c.shape)[-2:]
        members["c"] = jnp.broadcast_to(c, (*a.shape[:-2], *matrix)).reshape(count, *matrix)
    y = jax.lax.map(lambda member: _on_one_matrix(values=values, scales=scales, **member, **options), members)
    return y.reshape(shape)


def _outputs(a: Any, values: Any, dtype: str, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((*a.shape[:-1], values.shape[-3] * OCTET_ROWS), dtype)]


def _definition(
    a: jax.Array,
    values: jax.Array,
    scales: jax.Array,
    c: jax.Array | None,
    layer: jax.Array | None,
    alpha: float,
    beta: float,
    rounds_activations: bool,
    dtype: str,
) -> list[jax.Array]:
    a = a.astype(jnp.float32)  # Outside the loop, so that its gradient is summed in float32 too.

    # A loop over the rows of an octet holds an eighth of the weights at a time, and keeps any sharding.
    # It also waits for `a`. Without it, XLA:CPU dequantises all of a model's layers before its first dot.
    # The checkpoint makes the backward pass dequantise again, and not keep the weights.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def product(row: jax.Array) -> jax.Array:
        weights = _packing.dequantize(_of_layer(values, layer), _of_layer(scales, layer), row)
        return jnp.einsum("...k,nk->...n", a, weights, precision="highest")

    y = jnp.moveaxis(jax.lax.map(product, jnp.arange(OCTET_ROWS, dtype=jnp.int32)), 0, -1)
    y = scale_and_add(jax.lax.collapse(y, y.ndim - 2), c, alpha, beta, dtype)
    return [y if layer is None else jnp.where(in_range(layer, len(values)), y, jnp.nan)]


def _of_layer(leaf: jax.Array, layer: jax.Array | None) -> jax.Array:
    if layer is None:
        return leaf
    return jax.lax.dynamic_index_in_dim(leaf, layer, keepdims=False, allow_negative_indices=False)


def _axes(a: Any, values: Any, scales: Any, **_: Any) -> Axes:
    rows, columns = row_axes(a.ndim - 1), "columns" if values.shape[-3] > 1 else None
    k = "K" if _packing.can_cut_rows(values, scales) else None
    names = {
        "values": (columns, k, None),
        "scales": (columns, k, None),
        "a": (*rows, k),
        "c": (*rows, columns),
    }
    return Axes(names, [(*rows, columns)])


def _dot(a: Any, values: Any, **_: Any) -> Dot:
    return Dot(a.shape, (values.shape[-3] * OCTET_ROWS, a.shape[-1]), (a.ndim - 1, 1))


def _batched(batch: Batch) -> list[jax.Array] | None:
    if not batch.maps_only("a", "c"):
        return None
    a = batch.stacked("a")
    return batch.bind(a=a, c=batch.broadcastable("c", a.ndim))


def _call_example(
    a: Any, values: Any, scales: Any, c: Any = None, layer: Any = None, **options: Any
) -> jax.Array:
    """An example's operands are arrays, so it gives the leaves of the weight."""
    check = Checks("quantized_gemm")
    a, values, scales = check.floats("a", a), check.array("values", values), check.floats("scales", scales)
    c = None if c is None else check.floats("c", c)
    options = {"alpha": 1.0, "beta": 1.0, "dtype": a.dtype.name, "implementation": None} | options
    return quantized_gemm(
        a, QuantizedWeight(values, scales), c, check.layer(layer, "values", values), **options
    )


def _example_scales(data: ExampleData, *shape: int) -> np.ndarray:
    """Powers of two, so that the weights are exact in every dtype that a kernel may round them to."""
    return (2.0 ** -(3 + data.ints(3, *shape))).astype(data.dtype)


def _int4_example(data: ExampleData) -> dict[str, Any]:
    k = 8 * data.width
    shape = (3, 2, k // 64, OCTET_ROWS)
    return {
        "a": data.floats(2, 3, k),
        "values": data.words(3, 2, k // CHUNK_COLUMNS, CELL_WORDS),
        "scales": np.concatenate(
            [_example_scales(data, *shape), data.ints(16, *shape).astype(data.dtype)], -1
        ),
        "c": data.floats(2 * OCTET_ROWS),
        "layer": data.ints(3),
        "beta": 0.5,
    }


def _fp8_example(data: ExampleData) -> dict[str, Any]:
    k = 4 * data.width
    return {
        "a": data.floats(4, k),
        # Without the top bit of its exponent, a value is below 2 and is no NaN.
        "values": data.words(4, k // CHUNK_COLUMNS, 2 * CELL_WORDS) & np.uint32(0xBFBFBFBF),
        "scales": _example_scales(data, 4, 1, OCTET_ROWS),
        "alpha": 2.0,
    }


_EXAMPLES = {
    "int4_linear": Example(
        _int4_example,
        {"a": sharded(data=0), "values": sharded(model=1), "scales": sharded(model=1), "c": sharded(model=0)},
        (sharded(data=0, model=2),),
        function=_call_example,
    ),
    "fp8_linear": Example(
        _fp8_example,
        {"a": sharded(data=0), "values": sharded(model=0), "scales": sharded(model=0)},
        (sharded(data=0, model=1),),
        function=_call_example,
    ),
}

_OPERATOR = Operator(
    "quantized_gemm",
    _definition,
    _outputs,
    axes=_axes,
    batched=_batched,
    resident=("values", "scales"),
    on_shard=product_on_shard,
    examples=_EXAMPLES,
)
checkpoint_as_dot(_OPERATOR, _dot)
