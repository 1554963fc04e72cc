import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from infiniops_jax._primitive import Operator
from infiniops_jax.ops._checks import FLOAT_DTYPES, Checks

_DTYPES = (
    *(dtype.name for dtype in FLOAT_DTYPES),
    *("float64", "float8_e4m3fn", "float8_e5m2", "bool"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)


def copy(
    src: ArrayLike, out: ArrayLike, non_blocking: bool = False, *, implementation: str | None = None
) -> jax.Array:
    """Overwrite `out` with `src`, as `torch.Tensor.copy_` does. Donate `out`, and it changes in place.

    Args:
        src: Broadcasts to the shape of `out`. It is converted as `astype` would: by the kernel among
            float32, float16 and bfloat16, and by XLA otherwise.
        out: Floats, integers or bools, of any shape.
        non_blocking: Ignored: JAX never blocks.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        The new `out`.
    """
    check = Checks("copy")
    src, out = check.array("src", src), check.array("out", out)
    for name, array in (("src", src), ("out", out)):
        need = f"one of {', '.join(_DTYPES)}"
        check.require(array.dtype.name in _DTYPES, f"`{name}` must be {need}, got {array.dtype}", TypeError)
    if src.dtype not in FLOAT_DTYPES or out.dtype not in FLOAT_DTYPES:
        src = src.astype(out.dtype)
    check.broadcasts("src", src, out.shape)
    return _OPERATOR(implementation, {"src": src, "out": out}, written=("out",))[0]


def _definition(src: jax.Array, out: jax.Array) -> list[jax.Array]:
    return [jnp.broadcast_to(src.astype(out.dtype), out.shape)]


_OPERATOR = Operator("copy", _definition)
