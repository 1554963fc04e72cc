from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax._primitive import Operand, Operator
from infiniops_jax._primitive.checkpointing import checkpoint_as_named
from infiniops_jax.ops import _attention as attention
from infiniops_jax.ops import _attention_examples, _fp8
from infiniops_jax.ops import _varlen_rules as rules
from infiniops_jax.ops._checks import Checks, Indices, like
from infiniops_jax.ops._indexing import MAX_INDEX
from infiniops_jax.ops._varlen_definition import definition, differentiated
from infiniops_jax.ops.flash_attn_backward import REVERSE


def flash_attn_varlen_func(
    q: Operand,
    k: Operand,
    v: Operand,
    cu_seqlens_q: Operand,
    cu_seqlens_k: Operand,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Operand | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Operand | None = None,
    *,
    layer: Operand | None = None,
    k_scale: Operand | None = None,
    v_scale: Operand | None = None,
    implementation: str | None = None,
) -> Any:
    """Attention over packed sequences, as FlashAttention-2's `flash_attn_varlen_func` does.

    Computes `softmax(softmax_scale * q @ k.T) @ v` for each sequence and head, with float32 sums.
    Query `i` is at position `p = i + keys - queries`, so the last query lines up with the last key.
    With packed keys in the dtype of `q`, `jax.grad` gives the gradients of `q`, `k` and `v`.

    Args:
        q: `[total_q, heads, head_size]`. Rows past the last sequence are padding, and give zeros.
        k: `[total_k, kv_heads, head_size]`, or `[pages, page_size, kv_heads, head_size]` with
            `block_table`. Head `h` reads KV head `h // (heads / kv_heads)`. In the dtype of `q`, or fp8.
        v: As `k`.
        cu_seqlens_q: `[batch + 1]`, the running totals of the query lengths, from 0.
        cu_seqlens_k: The same for the keys. With `block_table`, it only gives the lengths.
        max_seqlen_q: No sequence has more queries. Static under `jit`, as are the numbers and flags below.
        max_seqlen_k: No sequence has more keys.
        dropout_p: Must be 0.
        softmax_scale: `head_size ** -0.5` by default.
        causal: Sets the right side of the window to 0.
        window_size: `(left, right)`: a query sees keys `p - left` to `p + right`. Negative is no limit.
        softcap: If above 0, a score `s` becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`. Key `j` then loses `slope * abs(p - j)`.
        deterministic: Makes the gradients the same, bit for bit, each time. The results always are.
        return_attn_probs: Also return the log-sum-exp of each row of scores.
        block_table: `[batch, max_pages]`. Key `j` is at `k[table[j // page_size], j % page_size]`.
        layer: Says that `k` and `v` have a leading layer axis, and picks one. It may be traced.
        k_scale: What fp8 keys are multiplied by: a scalar, or float32 `[kv_heads]`. 1 by default.
        v_scale: The same for the values. Other dtypes ignore both.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `out`, with the shape and dtype of `q`; or with `return_attn_probs`, `(out, lse, None)`.
        `lse` is float32 `[heads, total_q]`. A row that sees no key has zeros, and an LSE of `+inf`.
    """
    check = Checks("flash_attn_varlen_func")
    axes = ("total_k", "kv_heads", "head_size") if block_table is None else attention.PAGED_AXES
    k, v, layer = attention.check_keys_and_values(check, axes, layer, k=k, v=v)
    q = attention.check_queries(check, q, ("total_q",), k)
    options = attention.check_scores(check, q, softmax_scale, causal, window_size, softcap)
    options |= attention.check_training_options(check, dropout_p, deterministic, return_attn_probs)
    for name, value in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        options[name] = check.static_int(name, value)
        check.require(options[name] >= 0, f"`{name}` must not be negative, got {value}")

    query_bounds, key_bounds = (
        check.indices("cu_seqlens_q", cu_seqlens_q),
        check.indices("cu_seqlens_k", cu_seqlens_k),
    )
    check.shape("cu_seqlens_q", query_bounds.array, ["batch + 1"])
    check.require(query_bounds.array.size, "`cu_seqlens_q` must be [batch + 1], got [0]")
    check.shape("cu_seqlens_k", key_bounds.array, query_bounds.array.shape)
    if query_bounds.values is not None:
        check.require(
            query_bounds.values[0] == 0, f"`cu_seqlens_q` must start at 0, got {query_bounds.values[0]}"
        )
    queries = _check_bounds(check, "q", query_bounds, q.shape[0], options["max_seqlen_q"])
    batch, table = len(query_bounds.array) - 1, None
    if block_table is None:
        _check_bounds(check, "k", key_bounds, k.shape[-3], options["max_seqlen_k"])
    else:
        table = attention.check_block_table(check, block_table, batch)
        lengths = _check_bounds(check, "k", key_bounds, MAX_INDEX, options["max_seqlen_k"])
        if lengths is not None:
            capacity, longest = table.array.shape[1] * k.shape[-3], lengths.max(initial=0)
            check.require(
                longest <= capacity, f"`block_table` holds {capacity} keys a row, got a sequence of {longest}"
            )
            starts = attention.first_keys(1 if queries is None else queries, lengths, options["window_left"])
            attention.check_used_pages(check, table, np.where(queries == 0, lengths, starts), lengths, k)

    operands = {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": query_bounds.array,
        "cu_seqlens_k": key_bounds.array,
        "block_table": table.array if table else None,
        "alibi_slopes": attention.check_slopes(check, alibi_slopes, batch, q.shape[1]),
        "layer": layer,
        **_fp8.check_scales(check, k, k_scale, v_scale),
    }
    results = OPERATOR(implementation, operands, **options)
    return (*results, None) if options["return_lse"] else results[0]


def _check_bounds(check: Checks, side: str, bounds: Indices, total: int, longest: int) -> np.ndarray | None:
    """Returns the lengths, if they are known."""
    if bounds.values is None:
        return None
    name, lengths = f"cu_seqlens_{side}", np.diff(bounds.values)
    check.in_range(name, bounds.values, 0, total)
    if (falls := np.flatnonzero(lengths < 0)).size:
        before, after = bounds.values[falls[0] : falls[0] + 2]
        check.require(False, f"`{name}` must not decrease, got {after} after {before}")
    found = lengths.max(initial=0)
    check.require(
        found <= longest, f"`max_seqlen_{side}` is {longest}, but `{name}` has a sequence of {found}"
    )
    return lengths


def _outputs(q: Any, return_lse: bool, **_: Any) -> list[jax.ShapeDtypeStruct]:
    lse = jax.ShapeDtypeStruct((q.shape[1], q.shape[0]), jnp.float32)
    return [*like(q), lse] if return_lse else like(q)


OPERATOR = Operator(
    "flash_attn_varlen_func",
    definition,
    _outputs,
    axes=rules.axes,
    batched=rules.batched,
    resident=("k", "v"),
    differentiated=differentiated,
    reverse=REVERSE,
    examples=_attention_examples.VARLEN,
)
checkpoint_as_named(OPERATOR, attention.CHECKPOINT_NAME)
