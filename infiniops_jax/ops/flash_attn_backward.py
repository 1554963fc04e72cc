"""Attention's backward pass, as a private operator. Its struct is `csrc/ops/flash_attn_backward.h`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax import providers
from infiniops_jax._primitive import Application, Operator, Reverse
from infiniops_jax.ops import _backward_rules as rules
from infiniops_jax.ops import _fp8
from infiniops_jax.ops._attend import layer_is_bad
from infiniops_jax.ops._checks import like
from infiniops_jax.ops._varlen_definition import differentiated

WITH_GRADIENTS = ("q", "k", "v")
NO_SECOND_ORDER = "attention's kernels have first derivatives only, got one asked of a gradient"


def obstacle(forward: Application, moving: Sequence[str]) -> str | None:
    if forward.operands.get("block_table") is not None:
        return "its backward kernels take packed keys, got a `block_table`"
    if _fp8.is_fp8(forward["k"]):
        return f"its backward kernels take keys in the dtype of `q`, got {forward['k'].dtype}"
    if other := next((name for name in moving if name not in WITH_GRADIENTS), None):
        return (
            f"its backward kernels give the gradients of `q`, `k` and `v`, got one asked of `{other}`, "
            "which `jax.lax.stop_gradient` would make a constant"
        )
    return None


def bind_backward(
    operator: Operator,
    forward: Application,
    results: Sequence[jax.Array],
    cotangents: Sequence[jax.Array | None],
    *names: str,
) -> dict[str, jax.Array]:
    """Calls a backward operator, whose last operands are those of the forward call with these names."""
    (out, lse), (dout, dlse) = results, cotangents
    operands = {"dout": jnp.zeros_like(out) if dout is None else dout, "dlse": dlse}
    operands |= {name: forward[name] for name in WITH_GRADIENTS} | {"out": out, "lse": lse}
    operands |= {name: forward[name] for name in names}
    options = {name: value for name, value in forward.options.items() if name != "return_lse"}
    gradients = operator(providers.for_backward(forward.implementation), operands, **options)
    return dict(zip(WITH_GRADIENTS, gradients, strict=True))


def _backward(
    forward: Application, results: Sequence[jax.Array], cotangents: Sequence[jax.Array | None]
) -> dict[str, jax.Array]:
    names = "cu_seqlens_q", "cu_seqlens_k", "alibi_slopes"
    if (layer := forward["layer"]) is None:
        return bind_backward(OPERATOR, forward, results, cotangents, *names)
    picked = {name: jax.lax.dynamic_index_in_dim(forward[name], layer, keepdims=False) for name in "kv"}
    is_bad = layer_is_bad(layer, forward["k"])  # The index was clamped, which must not pass for good.
    marked = [None if each is None else jnp.where(is_bad, jnp.nan, each) for each in cotangents]
    gradients = bind_backward(OPERATOR, forward.replace(**picked), results, marked, *names)
    for name in picked:
        zeros = jnp.zeros_like(forward[name])
        gradients[name] = jax.lax.dynamic_update_index_in_dim(zeros, gradients[name], layer, 0)
    return gradients


def gradient_shapes(q: Any, k: Any, v: Any, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [*like(q), *like(k), *like(v)]


def _definition(
    dout: jax.Array,
    dlse: jax.Array | None,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    out: jax.Array,
    lse: jax.Array,
    **call: Any,
) -> Sequence[jax.Array]:
    """It makes each tile's scores again, and so has no use for `out` and `lse`."""
    call |= dict.fromkeys(("block_table", "layer", "k_scale", "v_scale"))
    _, pull_back = jax.vjp(lambda *x: differentiated(*x, **call, return_lse=dlse is not None), q, k, v)
    return pull_back([dout] if dlse is None else [dout, dlse])


OPERATOR = Operator(
    "flash_attn_backward",
    _definition,
    gradient_shapes,
    axes=rules.axes,
    batched=rules.batched,
    on_shard=rules.on_shard,
    resident=("k", "v"),
    no_derivative=NO_SECOND_ORDER,
)

# The rule of `flash_attn_varlen_func`.
REVERSE = Reverse({"return_lse": True}, obstacle, _backward)
