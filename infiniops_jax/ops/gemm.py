from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from infiniops_jax._primitive import Operator
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._indexing import in_range


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
    *,
    preferred_element_type: DTypeLike | None = None,
    layer: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Compute `alpha * a @ b + beta * c`, as ONNX's Gemm does, summing in full float32.

    Args:
        a: `[..., K]`, or `[..., K, M]` with `trans_a`, in float32, float16 or bfloat16.
        b: `[K, N]`, or `[N, K]` with `trans_b`, in the dtype of `a`. `[N, K]` is the fast layout.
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
    b = check.floats("b", b, a.dtype)
    need = "[..., K, M]" if trans_a else "[..., K]"
    check.require(a.ndim > trans_a, f"`a` must be {need}, got {list(a.shape)}")
    outer: tuple[int | str, ...] = () if layer is None else ("layers",)
    outer += a.shape[:-2] if b.ndim > len(outer) + 2 else ()
    depth = a.shape[-2 if trans_a else -1]
    check.shape("b", b, (*outer, "N", depth) if trans_b else (*outer, depth, "N"))
    dtype = jnp.dtype(a.dtype if preferred_element_type is None else preferred_element_type)
    check.require(
        dtype in (a.dtype, jnp.float32),
        f"`preferred_element_type` must be float32 or the dtype of `a`, got {dtype}",
        TypeError,
    )
    if c is not None:
        c = check.floats("c", c, a.dtype)
        check.broadcasts("c", c, _outputs(a, b, trans_a, trans_b, dtype.name)[0].shape)
    return _OPERATOR(
        implementation,
        {"a": a, "b": b, "c": c, "layer": check.layer(layer, "b", b)},
        alpha=check.static_float("alpha", alpha),
        beta=check.static_float("beta", beta),
        trans_a=trans_a,
        trans_b=trans_b,
        dtype=dtype.name,
    )[0]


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
        # XLA can fold a bare slice into its dot, so a bad layer spoils the result and not the weights.
        b = (
            jax.lax.dynamic_index_in_dim(b, layer, 0, False, allow_negative_indices=False)
            if len(b)
            else b.sum(0)
        )
    c, batch = c if beta else None, tuple(range(b.ndim - 2))
    y = jax.lax.dot_general(
        a,
        b,
        (([a.ndim - 1 - trans_a], [b.ndim - 2 + trans_b]), (batch, batch)),
        precision="highest" if a.dtype == jnp.float32 else None,  # The default is TF32 on a GPU.
        # A bare product rounds in the dot, which saves a pass over the result.
        preferred_element_type=dtype if alpha == 1 and c is None else jnp.float32,
    )
    y = y if alpha == 1 else alpha * y
    y = (y if c is None else y + beta * c.astype(y.dtype)).astype(dtype)
    return [y if layer is None else jnp.where(known, y, jnp.nan)]


_OPERATOR = Operator("gemm", _definition, _outputs)
