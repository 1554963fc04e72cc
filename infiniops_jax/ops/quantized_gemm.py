"""The private operator that `gemm` calls for a `QuantizedWeight`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax._primitive import Axes, Batch, Example, ExampleData, Operator, read, row_axes, sharded
from infiniops_jax.ops import _packing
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
    c: jax.Array | None = None,
    layer: jax.Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    rounds_activations: bool = False,
    dtype: str | None = None,
    implementation: str | None = None,
) -> jax.Array:
    return _OPERATOR(
        implementation,
        {"a": a, "values": values, "scales": scales, "c": c, "layer": layer},
        alpha=alpha,
        beta=beta,
        rounds_activations=rounds_activations,
        dtype=dtype or a.dtype.name,
    )[0]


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
    members = {"a": a.reshape(count, *a.shape[-2:]), "layer": layers}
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
    # As a checkpoint, it keeps the packed weight for the backward pass, and not the float32 one.
    y = scale_and_add(jax.checkpoint(_product)(a, values, scales, layer), c, alpha, beta, dtype)
    return [y if layer is None else jnp.where(in_range(layer, len(values)), y, jnp.nan)]


def _product(a: jax.Array, values: jax.Array, scales: jax.Array, layer: jax.Array | None) -> jax.Array:
    if layer is not None:
        pick = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
        values, scales = pick(values, layer), pick(scales, layer)
    weight = _packing.dequantize(values, scales)
    return jnp.einsum("...k,nk->...n", a.astype(jnp.float32), weight, precision="highest")


def _axes(a: Any, values: Any, scales: Any, **_: Any) -> Axes:
    (octets, chunks), groups = values.shape[-3:-1], scales.shape[-2]
    # A row with one scale can be cut at any chunk, and others only between groups of one size.
    if groups == 1:
        pieces = chunks
    else:
        is_even = groups * (_packing.group_size_of(a.shape[-1], groups) or 0) == a.shape[-1]
        pieces = groups if is_even else 1
    rows, columns, k = row_axes(a.ndim - 1), "columns" if octets > 1 else None, "K" if pieces > 1 else None
    names = {
        "values": (columns, k, None),
        "scales": (columns, k, None),
        "a": (*rows, k),
        "c": (*rows, columns),
    }
    return Axes(names, [(*rows, columns)])


def _batched(batch: Batch) -> list[jax.Array] | None:
    if not batch.maps_only("a", "c"):
        return None
    a = batch.stacked("a")
    return batch.bind(a=a, c=batch.broadcastable("c", a.ndim))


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
        function=_on_one_matrix,
    ),
    "fp8_linear": Example(
        _fp8_example,
        {"a": sharded(data=0), "values": sharded(model=0), "scales": sharded(model=0)},
        (sharded(data=0, model=1),),
        function=_on_one_matrix,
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
