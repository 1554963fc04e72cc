"""Attention with no cache, so that a model's `forward` also serves training."""

import numbers
from typing import Any, NamedTuple, Self

import jax
import numpy as np

import infiniops_jax as ops
from infiniops_jax.engine.protocol import KVLayer, Model, check_members, checked_layer, window_size


class _Options(NamedTuple):
    """The arguments of `flash_attn_varlen_func` that are static, and the same for every layer."""

    max_seqlen_q: int
    max_seqlen_k: int
    deterministic: bool
    implementation: str | None


@jax.tree_util.register_pytree_node_class
class PackedKV:
    """A `kv` for whole sequences that are packed end to end. It keeps no cache, and `grad` goes through it.

    Args:
        model: The model whose `forward` gets it.
        cu_seqlens: `[sequences + 1]` integers from 0: where each sequence starts, then where the last ends.
            It may be traced. Rows past its end are padding.
        max_seqlen: A static bound on the sequences' lengths.
        deterministic: Whether attention's gradient must have the same bits each time.
        implementation: The provider for attention. `None` picks the best one for the device. Forward
            mode and higher orders need `"xla"`.
    """

    _layers: tuple[KVLayer, ...]
    _options: _Options
    _cu_seqlens: Any

    def __init__(
        self,
        model: Model,
        cu_seqlens: Any,
        max_seqlen: int,
        *,
        deterministic: bool = False,
        implementation: str | None = None,
    ) -> None:
        check_members(model)
        if not isinstance(max_seqlen, numbers.Integral) or max_seqlen < 1:
            raise ValueError(f"`max_seqlen` must be a positive Python int, got {max_seqlen!r:.200}.")
        self._layers = tuple(model.kv_layers)
        self._options = _Options(int(max_seqlen), int(max_seqlen), deterministic, implementation)
        self._cu_seqlens = cu_seqlens if isinstance(cu_seqlens, jax.Array) else np.asarray(cu_seqlens)

    def attend(
        self,
        layer: int | jax.Array,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        softmax_scale: float | None = None,
        softcap: float = 0.0,
    ) -> tuple[jax.Array, Self]:
        out = ops.flash_attn_varlen_func(
            q,
            k,
            v,
            cu_seqlens_q=self._cu_seqlens,
            cu_seqlens_k=self._cu_seqlens,
            softmax_scale=softmax_scale,
            causal=True,
            window_size=window_size(checked_layer(self._layers, layer, len(q), q, k, v)),
            softcap=softcap,
            **self._options._asdict(),
        )
        return out, self

    def tree_flatten(self) -> tuple[tuple[Any], tuple[Any, ...]]:
        return (self._cu_seqlens,), (self._layers, self._options)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: tuple[Any]) -> Self:
        self = cls.__new__(cls)
        (self._layers, self._options), (self._cu_seqlens,) = static, children
        return self
