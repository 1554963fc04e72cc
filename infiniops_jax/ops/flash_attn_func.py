from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Application, Axes, Batch, Operand, Operator, Reverse
from infiniops_jax._primitive.checkpointing import checkpoint_as_named
from infiniops_jax.ops import _attention as attention
from infiniops_jax.ops import _attention_examples, _backward_rules
from infiniops_jax.ops import flash_attn_backward as backward
from infiniops_jax.ops import flash_attn_varlen_func as varlen
from infiniops_jax.ops._checks import Checks, like
from infiniops_jax.ops._folding import as_query_heads, by_sequence
from infiniops_jax.ops._indexing import MAX_INDEX
from infiniops_jax.ops._varlen_definition import differentiated

_BY_TOKEN = ("q", "k", "v", "out", "dout")
_BY_QUERY = ("lse", "dlse")
_NOT_FOR_BATCHES = dict.fromkeys(("layer", "k_scale", "v_scale"))


def flash_attn_func(
    q: Operand,
    k: Operand,
    v: Operand,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Operand | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    implementation: str | None = None,
) -> Any:
    """Attention over a batch of sequences of one length, as FlashAttention-2's `flash_attn_func` does.

    Computes `softmax(softmax_scale * q @ k.T) @ v` for each sequence and head, with float32 sums.
    Query `i` is at position `p = i + seqlen_k - seqlen_q`, so the last query lines up with the last key.
    `jax.grad` gives the gradients of `q`, `k` and `v`.

    Args:
        q: `[batch, seqlen_q, heads, head_size]`.
        k: `[batch, seqlen_k, kv_heads, head_size]`, in the dtype of `q`. Head `h` reads KV head
            `h // (heads / kv_heads)`.
        v: As `k`.
        dropout_p: Must be 0. Static under `jit`, as are the numbers and flags below.
        softmax_scale: `head_size ** -0.5` by default.
        causal: Sets the right side of the window to 0.
        window_size: `(left, right)`: a query sees keys `p - left` to `p + right`. Negative is no limit.
        softcap: If above 0, a score `s` becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`. Key `j` then loses `slope * abs(p - j)`.
        deterministic: Makes the gradients the same, bit for bit, each time. The results always are.
        return_attn_probs: Also return the log-sum-exp of each row of scores.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `out`, with the shape and dtype of `q`; or with `return_attn_probs`, `(out, lse, None)`.
        `lse` is float32 `[batch, heads, seqlen_q]`. A row that sees no key has zeros, and an LSE of `+inf`.
    """
    check = Checks("flash_attn_func")
    k = check.floats("k", k)
    k, v, _ = attention.check_keys_and_values(
        check, ("batch", "seqlen_k", "kv_heads", "head_size"), None, k=k, v=v
    )
    q = attention.check_queries(check, q, (k.shape[0], "seqlen_q"), k)
    options = attention.check_scores(check, q, softmax_scale, causal, window_size, softcap)
    options |= attention.check_training_options(check, dropout_p, deterministic, return_attn_probs)
    tokens = _most_tokens(q, k)
    check.require(tokens <= MAX_INDEX, f"the batch must have at most {MAX_INDEX} tokens, got {tokens}")
    slopes = attention.check_slopes(check, alibi_slopes, q.shape[0], q.shape[2])
    results = _OPERATOR(implementation, {"q": q, "k": k, "v": v, "alibi_slopes": slopes}, **options)
    return (*results, None) if options["return_lse"] else results[0]


def _most_tokens(q: Any, k: Any) -> int:
    """Of the queries or the keys. A batch whose size `jax.export` has left open counts as one sequence."""
    batch = 1 if jax.export.is_symbolic_dim(q.shape[-4]) else q.shape[-4]
    return batch * max(q.shape[-3], k.shape[-3])


def _outputs(q: Any, return_lse: bool, **_: Any) -> list[jax.ShapeDtypeStruct]:
    batch, queries, heads = q.shape[:3]
    return [*like(q), jax.ShapeDtypeStruct((batch, heads, queries), jnp.float32)] if return_lse else like(q)


def _packed(
    q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[dict[str, Any], dict[str, Any], dict[str, int]]:
    """As packed sequences: the three operands, their bounds, and the options that give their lengths."""
    tokens = {"q": _end_to_end(q), "k": _end_to_end(k), "v": _end_to_end(v)}
    lengths, sequences = {"q": q.shape[1], "k": k.shape[1]}, jnp.arange(q.shape[0] + 1, dtype=jnp.int32)
    bounds = {f"cu_seqlens_{side}": sequences * length for side, length in lengths.items()}
    return tokens, bounds, {f"max_seqlen_{side}": length for side, length in lengths.items()}


def _end_to_end(tokens: jax.Array) -> jax.Array:
    return jax.lax.collapse(tokens, 0, 2)


def _definition(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    alibi_slopes: jax.Array | None,
    implementation: str | None,
    **options: Any,
) -> list[jax.Array]:
    tokens, bounds, lengths = _packed(q, k, v)
    operands = tokens | bounds | {"block_table": None, "alibi_slopes": alibi_slopes} | _NOT_FOR_BATCHES
    out, *lse = Application(varlen.OPERATOR, implementation, operands, (), options | lengths).bind()
    return [out.reshape(q.shape), *(each.reshape(len(each), *q.shape[:2]).swapaxes(0, 1) for each in lse)]


def _differentiated(
    q: jax.Array, k: jax.Array, v: jax.Array, alibi_slopes: jax.Array | None, **options: Any
) -> list[jax.Array]:
    """Each sequence alone, so that the compiler can shard the batch."""

    def one_sequence(q: jax.Array, k: jax.Array, v: jax.Array, slopes: jax.Array | None) -> list[jax.Array]:
        tokens, bounds, lengths = _packed(q[None], k[None], v[None])
        call: dict[str, Any] = {**tokens, **bounds, **lengths, **options, **_NOT_FOR_BATCHES}
        return differentiated(**call, block_table=None, alibi_slopes=slopes)

    slopes_axis = None if alibi_slopes is None or alibi_slopes.ndim == 1 else 0
    return jax.vmap(one_sequence, (0, 0, 0, slopes_axis))(q, k, v, alibi_slopes)


def _backward_definition(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    out: jax.Array,
    dout: jax.Array,
    lse: jax.Array,
    dlse: jax.Array | None,
    alibi_slopes: jax.Array | None,
    implementation: str | None,
    **options: Any,
) -> list[jax.Array]:
    tokens, bounds, lengths = _packed(q, k, v)
    by_head = [None if each is None else jax.lax.collapse(each.swapaxes(0, 1), 1, 3) for each in (lse, dlse)]
    operands = {"dout": _end_to_end(dout), "dlse": by_head[1], **tokens}
    operands |= {"out": _end_to_end(out), "lse": by_head[0], **bounds, "alibi_slopes": alibi_slopes}
    gradients = Application(backward.OPERATOR, implementation, operands, (), options | lengths).bind()
    return [gradient.reshape(x.shape) for gradient, x in zip(gradients, (q, k, v), strict=True)]


def _axes(k: Any, dout: Any = None, return_lse: bool = False, **_: Any) -> Axes:
    """Of both passes."""
    heads = _backward_rules.heads_axis(k)
    by_token, by_query = ("batch", None, heads, None), ("batch", heads, None)
    names = dict.fromkeys(_BY_TOKEN, by_token) | dict.fromkeys(_BY_QUERY, by_query)
    outputs = [by_token, by_query][: 1 + return_lse] if dout is None else [by_token] * 3
    return Axes(names | {"alibi_slopes": ("batch", heads)}, outputs)


def _as_one_batch(batch: Batch) -> list[jax.Array] | None:
    """The members' sequences, end to end. It serves both passes."""
    if batch.size * _most_tokens(batch["q"], batch["k"]) > MAX_INDEX:
        return None
    changes = {name: batch.joined(name) for name in batch.application.given if name != "alibi_slopes"}
    if (slopes := by_sequence(batch, "alibi_slopes", 1, batch["q"].shape[-4])) is not None:
        changes["alibi_slopes"] = _end_to_end(slopes)
    return [*map(batch.parted, batch.bind(**changes))]


def _batched(batch: Batch) -> list[jax.Array] | None:
    return as_query_heads(batch, lse_axis=1) if batch.maps_only("q", "alibi_slopes") else _as_one_batch(batch)


def _backward(
    forward: Application, results: Sequence[jax.Array], cotangents: Sequence[jax.Array | None]
) -> dict[str, jax.Array]:
    return backward.bind_backward(_BACKWARD, forward, results, cotangents, "alibi_slopes")


# Operators of their own, since only a batch of equal sequences can be sharded.
_OPERATOR = Operator(
    "flash_attn_func",
    _definition,
    _outputs,
    runs_as=varlen.OPERATOR,
    axes=_axes,
    batched=_batched,
    differentiated=_differentiated,
    reverse=Reverse({"return_lse": True}, backward.obstacle, _backward),
    examples=_attention_examples.DENSE,
)
_BACKWARD = Operator(
    "flash_attn_func_backward",
    _backward_definition,
    backward.gradient_shapes,
    runs_as=backward.OPERATOR,
    axes=_axes,
    batched=_as_one_batch,
    on_shard=_backward_rules.on_shard,
    no_derivative=backward.NO_SECOND_ORDER,
)
checkpoint_as_named(_OPERATOR, attention.CHECKPOINT_NAME)
