from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import (
    Axes,
    Batch,
    Example,
    NoneForRefs,
    Operand,
    Operator,
    as_result,
    read,
    row_axes,
    sharded,
)
from infiniops_jax.ops._checks import FLOAT_DTYPES, Checks

_DTYPES = (
    *(dtype.name for dtype in FLOAT_DTYPES),
    *("float64", "float8_e4m3fn", "float8_e5m2", "bool"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def copy(
    src: Operand, out: Operand, non_blocking: bool = False, *, implementation: str | None = None
) -> jax.Array | NoneForRefs:
    """Overwrite `out` with `src`, as `torch.Tensor.copy_` does.

    `out` changes in place if it is donated, a Ref, or a view of a Ref such as `ref.at[..., :4]`.

    Args:
        src: Broadcasts to the shape of `out`. It is converted as `astype` would: by the kernel among
            float32, float16 and bfloat16, and by XLA otherwise.
        out: Floats, integers or bools, of any shape.
        non_blocking: Ignored: JAX never blocks.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        The new `out`, or `None` if it is a Ref or a view.
    """
    check = Checks("copy")
    src, out = check.array("src", src), check.array("out", out)
    for name, array in (("src", src), ("out", out)):
        need = f"one of {', '.join(_DTYPES)}"
        check.require(array.dtype.name in _DTYPES, f"`{name}` must be {need}, got {array.dtype}", TypeError)
    if src.dtype not in FLOAT_DTYPES or out.dtype not in FLOAT_DTYPES:
        src = read(src).astype(out.dtype)
    check.broadcasts("src", src, out.shape)
    return as_result(_OPERATOR(implementation, {"src": src, "out": out}, written=("out",)))


def _definition(src: jax.Array, out: jax.Array) -> list[jax.Array]:
    return [jnp.broadcast_to(src.astype(out.dtype), out.shape)]


def _axes(out: Any, **_: Any) -> Axes:
    return Axes(dict.fromkeys(("out", "src"), row_axes(out.ndim)))


def _batched(batch: Batch) -> list[jax.Array]:
    out = batch.stacked("out")
    return batch.bind(src=batch.broadcastable("src", out.ndim), out=out)


_EXAMPLES = {
    "copy": Example(
        lambda d: {"src": d.floats(1, d.width + 2, dtype="float32"), "out": d.floats(4, 3, d.width + 2)},
        {"src": sharded(model=1), "out": sharded(data=0, model=2)},
        written=("out",),
    ),
    "copy_same_dtype": Example(
        lambda d: {"src": d.floats(d.width), "out": d.floats(4, d.width)},
        {"out": sharded(data=0)},
        written=("out",),
    ),
}

_OPERATOR = Operator("copy", _definition, axes=_axes, batched=_batched, examples=_EXAMPLES)
