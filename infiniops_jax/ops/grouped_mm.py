from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from infiniops_jax._primitive import Application, Axes, Batch, Example, Operand, Operator, Split, sharded
from infiniops_jax._primitive.checkpointing import Dot, checkpoint_as_dot
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._grouped_product import grouped_product
from infiniops_jax.ops._product import summed_over


def grouped_mm(
    mat_a: Operand,
    mat_b: Operand,
    *,
    offs: Operand,
    trans_b: bool = False,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Multiply each group of rows by its own matrix, as `torch.nn.functional.grouped_mm` does.

    Args:
        mat_a: `[M, K]`, in float32, float16 or bfloat16, with the groups' rows end to end.
        mat_b: `[groups, K, N]`, or `[groups, N, K]` with `trans_b`, in the dtype of `mat_a`.
        offs: `[groups]`: where each group ends, from 0 to `M` and in order. A traced end is raised to
            the one before it, and lowered to `M`.
        trans_b: Static under `jit`.
        preferred_element_type: float32, to leave the result unrounded.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `[M, N]`, in the dtype of `mat_a` unless float32 is preferred. Rows past the last end are zeros.
    """
    check = Checks("grouped_mm")
    trans_b = check.static_flag("trans_b", trans_b)
    mat_a = check.floats("mat_a", mat_a)
    check.shape("mat_a", mat_a, ("M", "K"))
    rows, k = mat_a.shape
    mat_b = check.floats("mat_b", mat_b, mat_a.dtype)
    check.shape("mat_b", mat_b, ("groups", "N", k) if trans_b else ("groups", k, "N"))
    ends = check.indices("offs", offs)
    check.shape("offs", ends.array, mat_b.shape[:1])
    check.in_range("offs", ends.values, 0, rows)
    if ends.values is not None and (drops := np.flatnonzero(np.diff(ends.values) < 0)).size:
        before, after = ends.values[drops[0] :][:2]
        check.require(False, f"`offs` must not decrease, got {after} after {before}")
    dtype = check.result_dtype(preferred_element_type, "mat_a", mat_a)
    operands = {"mat_a": mat_a, "mat_b": mat_b, "offs": ends.array}
    return _OPERATOR(implementation, operands, trans_b=trans_b, dtype=dtype.name)[0]


def _outputs(mat_a: Any, mat_b: Any, trans_b: bool, dtype: str, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((mat_a.shape[0], mat_b.shape[1 if trans_b else 2]), dtype)]


def _definition(
    mat_a: jax.Array, mat_b: jax.Array, offs: jax.Array, trans_b: bool, dtype: str
) -> list[jax.Array]:
    groups = len(offs)
    ids = jnp.searchsorted(jax.lax.cummax(offs), jnp.arange(len(mat_a), dtype=jnp.int32), side="right")
    return [grouped_product(mat_a, mat_b, jnp.where(ids < groups, ids, -1), groups, trans_b, dtype)]


def _axes(trans_b: bool, **_: Any) -> Axes:
    names = {"mat_b": ("columns", "K") if trans_b else ("K", "columns"), "mat_a": ("rows", "K")}
    return Axes(names, [("rows", "columns")])


def _dot(mat_a: Any, mat_b: Any, trans_b: bool, **_: Any) -> Dot:
    """Each row meets one matrix, as in a linear layer."""
    return Dot(mat_a.shape, mat_b.shape[1:], (1, int(trans_b)))


def _on_shard(shard: Application, split: Split) -> list[jax.Array]:
    if "rows" in split:
        first = jax.lax.axis_index(split["rows"]) * len(shard["mat_a"])
        shard = shard.replace(offs=jnp.maximum(shard["offs"], first) - first)
    return summed_over(shard, split.get("K", ()))


def _batched(batch: Batch) -> list[jax.Array] | None:
    if not batch.maps_only("mat_a"):
        return None
    by_row = batch["mat_a"].swapaxes(0, 1)  # So that all the members' rows of a group lie together.
    offs = batch["offs"].clip(0, len(by_row)) * batch.size
    (y,) = batch.bind(mat_a=jax.lax.collapse(by_row, 0, 2), offs=offs)
    return [y.reshape(*by_row.shape[:2], y.shape[1]).swapaxes(0, 1)]


_EXAMPLES = {
    "grouped_mm": Example(
        lambda d: {
            "mat_a": d.floats(12, d.width),
            "mat_b": d.floats(3, d.width, 16),
            "offs": d.cu_seqlens(4, 3)[1:],
        },
        {"mat_a": sharded(data=0), "mat_b": sharded(model=2)},
        (sharded(data=0, model=1),),
    ),
}

_OPERATOR = Operator(
    "grouped_mm",
    _definition,
    _outputs,
    axes=_axes,
    batched=_batched,
    resident=("mat_b",),
    on_shard=_on_shard,
    examples=_EXAMPLES,
)
checkpoint_as_dot(_OPERATOR, _dot)
