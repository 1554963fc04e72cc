import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from infiniops_jax._primitive import (
    Axes,
    Batch,
    Example,
    Operand,
    Operator,
    read,
    row_axes,
    sharded,
)
from infiniops_jax._primitive.checkpointing import Dot, checkpoint_as_dot
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._indexing import in_range, take_or_nan
from infiniops_jax.ops._product import product_on_shard, scale_and_add
from infiniops_jax.ops.quantized_gemm import quantized_gemm
from infiniops_jax.ops.quantized_weight import QuantizedWeight, check_weight


def gemm(
    a: Operand,
    b: Operand | QuantizedWeight,
    c: Operand | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    preferred_element_type: DTypeLike | None = None,
    layer: Operand | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Compute `alpha * a @ b + beta * c`, as ONNX's Gemm does, summing in full float32.

    Args:
        a: `[..., K]`, or `[..., K, M]` with `trans_a`, in float32, float16 or bfloat16.
        b: `[K, N]`, or `[N, K]` with `trans_b`, in the dtype of `a`. A `QuantizedWeight` needs `trans_b`.
            For a batched product, it also has the axes that `a` has before its last two.
        c: Broadcasts to the result, in the dtype of `a`. It is not read if `beta` is 0.
        alpha: Static under `jit`, as are `beta`, `trans_a` and `trans_b`.
        preferred_element_type: float32, to leave the result unrounded.
        layer: Says that `b` has a leading layer axis, and picks one. It may be traced.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `[..., N]`, in the dtype of `a` unless float32 is preferred.
    """
    check = Checks("gemm")
    trans_a, trans_b = check.static_flag("trans_a", trans_a), check.static_flag("trans_b", trans_b)
    a = check.floats("a", a)
    check.require(
        trans_b or not isinstance(b, QuantizedWeight),
        "a QuantizedWeight is [out, in], so `trans_b` must be True, got False",
    )
    b = check_weight(check, "b", b, a.dtype)
    need = "[..., K, M]" if trans_a else "[..., K]"
    check.require(a.ndim > trans_a, f"`a` must be {need}, got {list(a.shape)}")
    outer: tuple[int | str, ...] = () if layer is None else ("layers",)
    outer += a.shape[:-2] if b.ndim > len(outer) + 2 else ()
    k = a.shape[-2 if trans_a else -1]
    check.shape("b", b, (*outer, "N", k) if trans_b else (*outer, k, "N"))
    dtype = check.result_dtype(preferred_element_type, "a", a)
    if c is not None:
        c = check.floats("c", c, a.dtype)
        check.broadcasts("c", c, _outputs(a, b, trans_a, trans_b, dtype.name)[0].shape)
    layer = check.layer(layer, "b", b)
    options: dict[str, Any] = {
        "alpha": check.static_float("alpha", alpha),
        "beta": check.static_float("beta", beta),
        "dtype": dtype.name,
    }
    if isinstance(b, QuantizedWeight):
        a = read(a).mT if trans_a else a
        return quantized_gemm(a, b, c, layer, implementation=implementation, **options)
    operands = {"a": a, "b": b, "c": c, "layer": layer}
    return _OPERATOR(implementation, operands, trans_a=trans_a, trans_b=trans_b, **options)[0]


def _outputs(
    a: Any, b: Any, trans_a: bool, trans_b: bool, dtype: str, **_: Any
) -> list[jax.ShapeDtypeStruct]:
    rows = (*a.shape[:-2], a.shape[-1]) if trans_a else a.shape[:-1]
    return [jax.ShapeDtypeStruct((*rows, b.shape[-2 if trans_b else -1]), dtype)]


def _definition(
    a: jax.Array,
    b: jax.Array,
    c: jax.Array | None,
    layer: jax.Array | None,
    alpha: float,
    beta: float,
    trans_a: bool,
    trans_b: bool,
    dtype: str,
) -> list[jax.Array]:
    if layer is not None:
        known = in_range(layer, len(b))
        # A bad layer puts NaN in the result and not in the weights, which saves a pass over them.
        b = (
            jax.lax.dynamic_index_in_dim(b, layer, 0, False, allow_negative_indices=False)
            if len(b)
            else b.sum(0)
        )
    c, batch = c if beta else None, tuple(range(b.ndim - 2))
    # A bare product rounds in the dot, which saves a pass over the result. But XLA:GPU makes one of a
    # single row or column a sum of products in the result's dtype, and so would round each of them.
    matrix_rows = a.shape[-1 if trans_a else -2] if a.ndim > 1 else 1
    rounds_in_dot = alpha == 1 and c is None and min(matrix_rows, *b.shape[-2:]) > 1
    y = jax.lax.dot_general(
        a,
        b,
        (([a.ndim - 1 - trans_a], [b.ndim - 2 + trans_b]), (batch, batch)),
        precision="highest" if a.dtype == jnp.float32 else None,  # The default is TF32 on a GPU.
        preferred_element_type=dtype if rounds_in_dot else jnp.float32,
    )
    y = scale_and_add(y, c, alpha, beta, dtype)
    return [y if layer is None else jnp.where(known, y, jnp.nan)]


def _axes(a: Any, b: Any, layer: Any, trans_a: bool, trans_b: bool, **_: Any) -> Axes:
    rows = row_axes(a.ndim - 1)
    batch = rows[: b.ndim - 2 - (layer is not None)]
    names = {
        "b": (*batch, "columns", "K") if trans_b else (*batch, "K", "columns"),
        "a": (*rows[:-1], "K", rows[-1]) if trans_a else (*rows, "K"),
        "c": (*rows, "columns"),
    }
    return Axes(names, [(*rows, "columns")])


def _dot(a: Any, b: Any, layer: Any, trans_a: bool, trans_b: bool, **_: Any) -> Dot:
    b_shape = b.shape[layer is not None :]
    batch = tuple(range(len(b_shape) - 2))
    return Dot(a.shape, b_shape, (a.ndim - 1 - trans_a, len(batch) + trans_b), batch)


def _batched(batch: Batch) -> list[jax.Array] | None:
    if batch.maps("layer"):
        return None
    a, b, layer = batch.stacked("a"), batch["b"], batch["layer"]
    c = batch.broadcastable("c", a.ndim)
    b_batch = b.ndim - 2 - (layer is not None)
    if b_batch == 0:
        return batch.bind(a=a, c=c)
    if batch.maps("b") and layer is not None:  # The layer axis must lead, so copy out that layer alone.
        b, layer = take_or_nan(jnp.moveaxis(b, 1, 0), layer), None
    if batch.maps("b") and b_batch == a.ndim - 2:
        return batch.bind(a=a, b=b, c=c, layer=layer)

    # The axes that `b` lacks join the rows: a member's own, or else the members'.
    a = a.mT if batch["trans_a"] else a
    place = 0 if batch.maps("b") else b_batch
    a = jnp.moveaxis(a, 0, place)
    shape = (*a.shape[:-1], b.shape[-2 if batch["trans_b"] else -1])

    def join_rows(array: jax.Array) -> jax.Array:
        return array.reshape(*shape[:b_batch], math.prod(shape[b_batch:-1]), array.shape[-1])

    if c is not None:
        c = jnp.moveaxis(jax.lax.broadcast_to_rank(c, a.ndim), 0, place)
        c = join_rows(jnp.broadcast_to(c, shape))
    (y,) = batch.bind(a=join_rows(a), b=b, c=c, layer=layer, trans_a=False)
    return [jnp.moveaxis(y.reshape(shape), place, 0)]


_EXAMPLES = {
    "linear": Example(
        lambda d: {
            "a": d.floats(2, 3, d.width),
            "b": d.floats(3, 10, d.width),
            "c": d.floats(10),
            "layer": d.ints(3),
            "trans_b": True,
            "beta": 0.5,
        },
        {"a": sharded(data=0), "b": sharded(model=1), "c": sharded(model=0)},
        (sharded(data=0, model=2),),
    ),
    "batched_gemm": Example(
        lambda d: {
            "a": d.floats(2, 8, 4),
            "b": d.floats(2, 8, 5),
            "c": d.floats(4, 1),
            "trans_a": True,
            "alpha": 2.0,
        },
        {"a": sharded(data=0, model=2), "b": sharded(data=0), "c": sharded(model=0)},
        (sharded(data=0, model=1),),
    ),
}

_OPERATOR = Operator(
    "gemm",
    _definition,
    _outputs,
    axes=_axes,
    batched=_batched,
    resident=("b",),
    on_shard=product_on_shard,
    examples=_EXAMPLES,
)
checkpoint_as_dot(_OPERATOR, _dot)
