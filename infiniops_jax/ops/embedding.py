import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from infiniops_jax._primitive import Operator
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._indexing import put_or_drop, take_or_nan


def embedding(
    input: ArrayLike,
    weight: ArrayLike,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    implementation: str | None = None,
) -> Any:
    """Look up rows of `weight`, as `torch.nn.functional.embedding` does.

    Args:
        input: Ids of any shape, from 0 to `vocabulary - 1`. A traced id outside that gives NaN.
        weight: `[vocabulary, width]`, in float32, float16 or bfloat16.
        padding_idx: Concerns gradients only: that row is returned as it is stored.
        max_norm: Each row that is looked up, and whose norm `n` is above it, is first multiplied by
            `max_norm / (n + 1e-7)`, once, in `weight` itself. Donate `weight`, and it changes in place.
        norm_type: The `p` of that p-norm, which may be infinite.
        scale_grad_by_freq: Concerns gradients only.
        sparse: Ignored.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `out`, `[*input.shape, width]` in the dtype of `weight`; or with `max_norm`, `(out, weight)`.
    """
    check = Checks("embedding")
    ids, weight = check.indices("input", input), check.floats("weight", weight)
    check.shape("weight", weight, ("vocabulary", "width"))
    vocabulary = weight.shape[0]
    if padding_idx is not None:
        check.require(
            -vocabulary <= check.static_int("padding_idx", padding_idx) < vocabulary,
            f"`padding_idx` must be from {-vocabulary} to {vocabulary - 1}, got {padding_idx}",
        )
    check.in_range("input", ids.values, 0, vocabulary - 1)
    operands = {"input": ids.array, "weight": weight}
    if max_norm is None:
        return _OPERATOR(implementation, operands, renormalize=False, max_norm=0.0, norm_type=0.0)[0]
    max_norm, norm_type = check.static_float("max_norm", max_norm), check.static_float("norm_type", norm_type)
    check.require(not math.isnan(norm_type), "`norm_type` must be a number, got nan")
    return tuple(
        _OPERATOR(
            implementation, operands, ("weight",), renormalize=True, max_norm=max_norm, norm_type=norm_type
        )
    )


def _outputs(input: Any, weight: Any, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((*input.shape, weight.shape[1]), weight.dtype)]


def _definition(
    input: jax.Array, weight: jax.Array, renormalize: bool, max_norm: float, norm_type: float
) -> list[jax.Array]:
    out = take_or_nan(weight, input)
    if not renormalize:
        return [out]
    if out.size:
        rows = out.astype(jnp.float32)
        norm = jnp.linalg.norm(rows, norm_type, axis=-1, keepdims=True)
        out = jnp.where(norm > max_norm, (rows * (max_norm / (norm + 1e-7))).astype(out.dtype), out)
    return [out, put_or_drop(weight, out, input)]


_OPERATOR = Operator("embedding", _definition, _outputs)
