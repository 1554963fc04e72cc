from typing import Any

import jax
from jax.typing import ArrayLike

from infiniops_jax._primitive import Operator
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._indexing import take_or_nan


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
) -> jax.Array:
    """Look up rows of `weight`, as `torch.nn.functional.embedding` does.

    Args:
        input: Ids of any shape, from 0 to `vocabulary - 1`. A traced id outside that gives NaN.
        weight: `[vocabulary, width]`, in float32, float16 or bfloat16.
        padding_idx: Concerns gradients only: that row is returned as it is stored.
        max_norm: Not implemented yet.
        norm_type: Concerns `max_norm` only.
        scale_grad_by_freq: Concerns gradients only.
        sparse: Ignored.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `[*input.shape, width]`, in the dtype of `weight`.
    """
    check = Checks("embedding")
    check.not_built(max_norm=max_norm is not None)
    ids, weight = check.indices("input", input), check.floats("weight", weight)
    check.shape("weight", weight, ("vocabulary", "width"))
    vocabulary = weight.shape[0]
    if padding_idx is not None:
        check.require(
            -vocabulary <= check.static_int("padding_idx", padding_idx) < vocabulary,
            f"`padding_idx` must be from {-vocabulary} to {vocabulary - 1}, got {padding_idx}",
        )
    check.in_range("input", ids.values, 0, vocabulary - 1)
    return _OPERATOR(implementation, {"input": ids.array, "weight": weight})[0]


def _outputs(input: Any, weight: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((*input.shape, weight.shape[1]), weight.dtype)]


def _definition(input: jax.Array, weight: jax.Array) -> list[jax.Array]:
    return [take_or_nan(weight, input)]


_OPERATOR = Operator("embedding", _definition, _outputs)
