import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import (
    Application,
    Axes,
    Batch,
    Example,
    Operand,
    Operator,
    Split,
    as_result,
    row_axes,
    sharded,
    with_auto_axes,
)
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._folding import Pool
from infiniops_jax.ops._indexing import put_or_drop, take_or_nan
from infiniops_jax.ops._sharded_rows import ShardedRows


def embedding(
    input: Operand,
    weight: Operand,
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
        padding_idx: That row gets no gradient. It is returned as it is stored.
        max_norm: Each row that is looked up, and whose norm `n` is above it, is first multiplied by
            `max_norm / (n + 1e-7)`, once, in `weight` itself. That is in place if `weight` is donated
            or a Ref. The gradient is that of the lookup alone.
        norm_type: The `p` of that p-norm, which may be infinite.
        scale_grad_by_freq: Divide each row's gradient by how often `input` has its id.
        sparse: Ignored.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `out`, `[*input.shape, width]` in the dtype of `weight`; or with `max_norm`, `(out, weight)`,
        unless `weight` is a Ref.
    """
    check = Checks("embedding")
    ids, weight = check.indices("input", input), check.floats("weight", weight)
    check.shape("weight", weight, ("vocabulary", "width"))
    vocabulary = weight.shape[0]
    if padding_idx is not None:
        padding_idx = check.static_int("padding_idx", padding_idx)
        check.require(
            -vocabulary <= padding_idx < vocabulary,
            f"`padding_idx` must be from {-vocabulary} to {vocabulary - 1}, got {padding_idx}",
        )
        padding_idx %= vocabulary
    by_frequency = check.static_flag("scale_grad_by_freq", scale_grad_by_freq)
    check.in_range("input", ids.values, 0, vocabulary - 1)
    options = {"renormalize": False, "max_norm": 0.0, "norm_type": 0.0}
    if max_norm is not None:
        options = {
            "renormalize": True,
            "max_norm": check.static_float("max_norm", max_norm),
            "norm_type": check.static_float("norm_type", norm_type),
        }
        check.require(not math.isnan(options["norm_type"]), "`norm_type` must be a number, got nan")
    out, *written = _OPERATOR(
        implementation,
        {"input": ids.array, "weight": weight},
        () if max_norm is None else ("weight",),
        **options,
    )
    if padding_idx is not None or by_frequency:
        out = _weigh_gradient(vocabulary, padding_idx, by_frequency, ids.array, out)
    return as_result([out, *written])


# Apart from the primitive, whose rule for `vmap` pools the ids that must be counted by member.
@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _weigh_gradient(
    vocabulary: int, padding_idx: int | None, by_frequency: bool, ids: jax.Array, out: jax.Array
) -> jax.Array:
    return out


@_weigh_gradient.defjvp
def _weigh_tangent(
    vocabulary: int, padding_idx: int | None, by_frequency: bool, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    (ids, out), tangent = primals, tangents[1]
    if by_frequency:
        uses = _count_uses(ids, vocabulary)[..., None].astype(jnp.float32)
        tangent = (tangent.astype(jnp.float32) / uses).astype(out.dtype)
    if padding_idx is not None:
        tangent = jnp.where(ids[..., None] == padding_idx, 0, tangent)
    return _weigh_gradient(vocabulary, padding_idx, by_frequency, ids, out), tangent


def _count_uses(ids: jax.Array, vocabulary: int) -> jax.Array:
    """How often each id occurs among them all. A bad one counts as 1."""

    def count(ids: jax.Array) -> jax.Array:
        uses = (
            jnp.zeros(max(vocabulary, 1), jnp.int32).at[ids].add(1, mode="drop", wrap_negative_indices=False)
        )
        return uses.at[ids].get(mode="fill", fill_value=1, wrap_negative_indices=False)

    return with_auto_axes(count, jax.typeof(ids).sharding)(ids)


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


def _lookup(input: jax.Array, weight: jax.Array, **_: Any) -> list[jax.Array]:
    """No rescaling, as in PyTorch. It goes through float32 so that a row's gradient is summed in that."""
    return [take_or_nan(weight.astype(jnp.float32), input).astype(weight.dtype), weight]


def _axes(input: Any, renormalize: bool, **_: Any) -> Axes:
    if renormalize:  # A norm needs its whole row, and each copy of a row must see every id.
        return Axes({"weight": ("vocabulary", None)})
    ids = row_axes(input.ndim)
    return Axes({"weight": ("vocabulary", "width"), "input": ids}, [(*ids, "width")])


def _on_shard(shard: Application, split: Split) -> list[jax.Array]:
    if "vocabulary" not in split:
        return shard.bind()
    rows = ShardedRows(shard["input"], len(shard["weight"]), split["vocabulary"])
    out, *written = shard.bind(input=rows.local_indices())
    return [rows.merge(out), *written]


def _batched(batch: Batch) -> list[jax.Array] | None:
    if not (pool := Pool.of(batch, "weight")):
        return None
    out, *written = batch.bind(input=pool.locate(batch.stacked("input")), **pool.operands)
    return [out, *(weight.reshape(batch["weight"].shape) for weight in written)]


_EXAMPLES = {
    "embedding": Example(
        lambda d: {"input": d.ints(30, 4, 3), "weight": d.floats(30, d.width)},
        {"input": sharded(data=0), "weight": sharded(model=1)},
        (sharded(data=0, model=2),),
    ),
    "embedding_max_norm": Example(
        lambda d: {"input": d.ints(10, 6), "weight": d.floats(10, d.width), "max_norm": 3.5},
        outputs=(sharded(),),
        written=("weight",),
    ),
}

_OPERATOR = Operator(
    "embedding",
    _definition,
    _outputs,
    axes=_axes,
    batched=_batched,
    resident=("weight",),
    on_shard=_on_shard,
    differentiated=_lookup,
    examples=_EXAMPLES,
)
