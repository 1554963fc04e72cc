import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from infiniops_jax._primitive import Batch, Example, ExampleData, Operand, Operator, read, sharded
from infiniops_jax.ops import _expert_sharding
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._expert_sharding import NO_EXPERT
from infiniops_jax.ops._gated_activation import ACTIVATIONS, gated
from infiniops_jax.ops._grouped_product import grouped_product, quantized_grouped_product
from infiniops_jax.ops._indexing import in_range
from infiniops_jax.ops._packing import CHUNK_COLUMNS, OCTET_ROWS
from infiniops_jax.ops.quantized_weight import QuantizedWeight, check_weight

_PER_TOKEN = ("hidden_states", "topk_weights", "topk_ids")


def fused_experts(
    hidden_states: Operand,
    w1: Operand | QuantizedWeight,
    w2: Operand | QuantizedWeight,
    topk_weights: Operand,
    topk_ids: Operand,
    activation: str = "silu",
    *,
    layer: Operand | None = None,
    preferred_element_type: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """Run each token through its experts' gated MLPs and sum the results, as vLLM's `fused_experts` does.

    Args:
        hidden_states: `[..., hidden]`, in float32, float16 or bfloat16.
        w1: `[experts, 2 * width, hidden]`: each expert's gate, then its `up`. It is in the dtype of
            `hidden_states`, or is a `QuantizedWeight`.
        w2: `[experts, hidden, width]`, likewise.
        topk_weights: `[..., topk]`: what each result is multiplied by, in any of the three dtypes.
        topk_ids: `[..., topk]`: each token's experts. An id of -1 adds nothing. Any other traced id that
            is out of range makes its token's row NaN.
        activation: `"silu"`, `"gelu"` or `"gelu_tanh"`.
        layer: Says that `w1` and `w2` have a leading layer axis, and picks one. It may be traced.
        preferred_element_type: float32, to leave the sum unrounded.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `[..., hidden]`, in the dtype of `hidden_states` unless float32 is preferred.
    """
    check = Checks("fused_experts")
    x = check.floats("hidden_states", hidden_states)
    check.require(x.ndim > 0, "`hidden_states` must be [..., hidden], got []")
    *tokens, hidden = x.shape
    w1, w2 = check_weight(check, "w1", w1, x.dtype), check_weight(check, "w2", w2, x.dtype)
    check.shape("w2", w2, (*([] if layer is None else ["layers"]), "experts", hidden, "width"))
    *outer, _, width = w2.shape
    check.shape("w1", w1, (*outer, 2 * width, hidden))
    check.require(outer[-1] and width, f"`w2` must have experts, and a width, got {list(w2.shape)}")
    ids = check.indices("topk_ids", topk_ids)
    check.shape("topk_ids", ids.array, (*tokens, "topk"))
    check.in_range("topk_ids", ids.values, NO_EXPERT, outer[-1] - 1)
    weights = check.floats("topk_weights", topk_weights)
    check.shape("topk_weights", weights, ids.array.shape)
    if weights.dtype != jnp.float32:
        weights = read(weights).astype(jnp.float32)
    names = ", ".join(map(repr, ACTIVATIONS))
    is_known = isinstance(activation, str) and activation in ACTIVATIONS
    check.require(is_known, f"`activation` must be one of {names}, got {activation!r}")
    operands = {
        "hidden_states": _as_matrix(x),
        **_leaves("w1", w1),
        **_leaves("w2", w2),
        "topk_weights": _as_matrix(weights),
        "topk_ids": _as_matrix(ids.array),
        "layer": check.layer(layer, "w1", w1),
    }
    (y,) = _OPERATOR(
        implementation,
        operands,
        activation=list(ACTIVATIONS).index(activation),
        dtype=check.result_dtype(preferred_element_type, "hidden_states", x).name,
        padding=tuple(w.padding if isinstance(w, QuantizedWeight) else (0, 0) for w in (w1, w2)),
    )
    return y if x.ndim == 2 else _reshaped(y, x.shape, jax.typeof(read(x)).sharding.spec[:-1])


def _leaves(name: str, weight: jax.Array | QuantizedWeight) -> dict[str, jax.Array | None]:
    if isinstance(weight, QuantizedWeight):
        return {name: weight.values, f"{name}_scales": weight.scales}
    return {name: weight, f"{name}_scales": None}


def _as_matrix(array: jax.Array) -> jax.Array:
    if array.ndim == 2:
        return array
    array = read(array)
    mesh_axes = tuple(jax.tree.leaves(jax.typeof(array).sharding.spec[:-1]))
    return _reshaped(array, (math.prod(array.shape[:-1]), array.shape[-1]), [mesh_axes or None])


def _reshaped(array: jax.Array, shape: tuple[int, ...], spec: Any) -> jax.Array:
    """Explicit mesh axes refuse most reshapes that do not say how the result is sharded."""
    sharding = jax.typeof(array).sharding
    is_sharded = not sharding.mesh.empty and any((*spec, *sharding.spec))
    return jnp.reshape(array, shape, out_sharding=sharding.update(spec=jax.P(*spec)) if is_sharded else None)


def _outputs(hidden_states: Any, dtype: str, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(hidden_states.shape, dtype)]


def _has_no_kernel(padding: tuple[tuple[int, int], ...], **_: Any) -> str | None:
    for name, (rows, columns) in zip(("w1", "w2"), padding, strict=True):
        if rows or columns:
            return (
                "its quantised experts have multiples of 8 rows and 32 columns, "
                f"got a `{name}` that is {rows} rows and {columns} columns short of that"
            )
    return None


def _definition(
    hidden_states: jax.Array,
    w1: jax.Array,
    w1_scales: jax.Array | None,
    w2: jax.Array,
    w2_scales: jax.Array | None,
    topk_weights: jax.Array,
    topk_ids: jax.Array,
    layer: jax.Array | None,
    activation: int,
    dtype: str,
    padding: tuple[tuple[int, int], ...],
) -> list[jax.Array]:
    outer = 1 if layer is None else 2
    experts = w1.shape[outer - 1]
    is_used = in_range(topk_ids, experts)
    is_good = (is_used | (topk_ids == NO_EXPERT)).all(-1, keepdims=True)
    if layer is not None:  # All the layers' experts are numbered together, so that no layer is copied.
        is_good &= in_range(layer, len(w1))
        topk_ids = layer * experts + topk_ids
    is_used &= is_good
    ids = jnp.where(is_used, topk_ids, NO_EXPERT).ravel()

    def project(
        rows: jax.Array, values: jax.Array, scales: Any, added: tuple[int, int], to: Any
    ) -> jax.Array:
        values = jax.lax.collapse(values, 0, outer)
        if scales is None:
            return grouped_product(rows, values, ids, experts, True, to)
        matrix = (values.shape[1] * OCTET_ROWS - added[0], values.shape[2] * CHUNK_COLUMNS - added[1])
        scales = jax.lax.collapse(scales, 0, outer)
        return quantized_grouped_product(rows, values, scales, ids, experts, matrix, to)

    # Through float32, so that the gradients of a token's slots are summed in that.
    slots = (*topk_ids.shape, hidden_states.shape[1])
    x = jnp.broadcast_to(hidden_states.astype(jnp.float32)[:, None], slots).astype(hidden_states.dtype)
    gate_up = project(jax.lax.collapse(x, 0, 2), w1, w1_scales, padding[0], x.dtype)
    y = project(gated(gate_up, list(ACTIVATIONS)[activation]), w2, w2_scales, padding[1], dtype)
    weighted = y.reshape(slots).astype(jnp.float32) * jnp.where(is_used, topk_weights, 0)[..., None]
    return [jnp.where(is_good, weighted.sum(1), jnp.nan).astype(dtype)]


def _recomputed(**arguments: Any) -> list[jax.Array]:
    """The result comes from the provider, so nothing is lost by running the definition only backwards."""
    arrays = {name: each for name, each in arguments.items() if isinstance(each, jax.Array)}
    return jax.checkpoint(lambda arrays: _definition(**arguments | arrays))(arrays)


def _batched(batch: Batch) -> list[jax.Array] | None:
    if not batch.maps_only(*_PER_TOKEN):
        return None
    (y,) = batch.bind(**{name: batch.joined(name) for name in _PER_TOKEN})
    return [batch.parted(y)]


def _example(data: ExampleData) -> dict[str, Any]:
    def matrices(rows: int, columns: int) -> np.ndarray:
        """A product is about as large as its input, which suits the tolerance of a check."""
        return (data.floats(3, 4, rows, columns, dtype=np.float32) / columns**0.5).astype(data.dtype)

    return {
        "hidden_states": data.floats(6, data.width),
        "w1": matrices(2 * 32, data.width),
        "w2": matrices(data.width, 32),
        "topk_weights": data.positive(6, 2) / 2,
        "topk_ids": data.ints(5, 6, 2) - 1,
        "layer": data.ints(3),
    }


_EXAMPLES = {
    "fused_experts": Example(_example, dict.fromkeys(_PER_TOKEN, sharded(data=0)), (sharded(data=0),)),
}

_OPERATOR = Operator(
    "fused_experts",
    _definition,
    _outputs,
    axes=_expert_sharding.axes,
    batched=_batched,
    has_no_kernel=_has_no_kernel,
    resident=_expert_sharding.WEIGHTS,
    on_shard=_expert_sharding.on_shard,
    differentiated=_recomputed,
    examples=_EXAMPLES,
)
