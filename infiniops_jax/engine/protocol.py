"""What the engine asks of a model, and what it gives the model to attend with."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp

_MEMBERS = "vocab_size", "context_length", "kv_layers", "forward", "logits"
_HEAD_DTYPES = "float32", "float16", "bfloat16"


@dataclass(frozen=True)
class KVLayer:
    """The shape of one attention layer's keys and values.

    Attributes:
        kv_heads: The number of key and value heads. The query heads are a multiple of it.
        head_size: The channels of each head.
        window: How many keys a query sees, its own included. `None` is all of them.
    """

    kv_heads: int
    head_size: int
    window: int | None = None

    def __post_init__(self) -> None:
        _require_positive("KVLayer's `kv_heads`", self.kv_heads)
        _require_positive("KVLayer's `head_size`", self.head_size)
        if self.window is not None:
            _require_positive("KVLayer's `window`", self.window)


class KV(Protocol):
    """Causal attention over each row's own sequence. It is a pytree, so a `scan` can carry it."""

    def attend(
        self,
        layer: int | jax.Array,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        softmax_scale: float | None = None,
        softcap: float = 0.0,
    ) -> tuple[jax.Array, Self]:
        """Store `k` and `v`, and attend with `q`.

        Args:
            layer: An index into the model's `kv_layers`. It may be traced if they are all alike.
            q: `[T, heads, head_size]`.
            k: `[T, kv_heads, head_size]`, in the dtype of `q`.
            v: As `k`.
            softmax_scale: `head_size ** -0.5` by default.
            softcap: If above 0, a score `s` becomes `softcap * tanh(s / softcap)`.

        Returns:
            The output, shaped like `q`, and the `kv` to use from here on.
        """


class Model(Protocol):
    """A language model without its parameters.

    For tensor parallelism it also has `shard(weights, size, axis_name)`. That returns the model as one of
    `size` devices runs it inside `shard_map`, and a `PartitionSpec` for each weight.

    It may have `kv_scales(weights)`, which gives what an fp8 cache divides keys and values by: floats of the
    shape `[layers, 2, 1]` or `[layers, 2, kv_heads]`, or `None` for ones.

    An EAGLE draft may need two more. `embed(weights, tokens)` gives the `[T, width]` embeddings as the first
    layer gets them. `forward_with_streams(weights, tokens, positions, kv, layers)` gives `forward`'s results,
    and then a list of the `[T, width]` residual streams that enter `layers`, which is a tuple of ints. The
    index after the last layer's stands for the final norm.
    """

    @property
    def vocab_size(self) -> int: ...
    @property
    def context_length(self) -> int: ...
    @property
    def kv_layers(self) -> Sequence[KVLayer]: ...

    def forward(
        self, weights: Any, tokens: jax.Array, positions: jax.Array, kv: Any
    ) -> tuple[jax.Array, Any]:
        """The `[T, width]` states after the final norm, and the last `kv`. Only `kv.attend` may mix rows."""

    def logits(self, weights: Any, hidden: jax.Array) -> jax.Array:
        """From `[n, width]` to `[n, vocab_size]`."""


def check_members(model: Any) -> None:
    if missing := [name for name in _MEMBERS if not hasattr(model, name)]:
        raise TypeError(
            f"A model must have {', '.join(_MEMBERS)}. {type(model).__name__} lacks {', '.join(missing)}."
        )
    _require_positive("The model's `vocab_size`", model.vocab_size)
    _require_positive("The model's `context_length`", model.context_length)
    layers = model.kv_layers
    if not (isinstance(layers, Sequence) and layers and all(isinstance(each, KVLayer) for each in layers)):
        raise ValueError(
            f"The model's `kv_layers` must be a list of one KVLayer or more, got {layers!r:.200}."
        )


def kv_scales_of(model: Any, weights: Any) -> jax.Array | None:
    """The model's scales for an fp8 cache, checked, as float32."""
    if (given := model.kv_scales(weights) if hasattr(model, "kv_scales") else None) is None:
        return None
    layers, scales = model.kv_layers, jnp.asarray(given, jnp.float32)
    heads = {layer.kv_heads for layer in layers}
    shapes = [[len(layers), 2, count] for count in sorted({1} | heads if len(heads) == 1 else {1})]
    if list(scales.shape) not in shapes:
        raise ValueError(
            f"The model's `kv_scales` must give {' or '.join(map(str, shapes))} floats or None, "
            f"got {list(scales.shape)}."
        )
    return scales


def is_traced(layer: Any) -> bool:
    return not isinstance(layer, numbers.Integral)


def checked_layer(
    layers: Sequence[KVLayer], layer: Any, rows: int, q: jax.Array, k: jax.Array, v: jax.Array
) -> KVLayer:
    """The entry of `kv_layers` for a call of `attend`, once the call agrees with it."""
    if is_traced(layer):
        name, found = "A traced layer", _any_of_alike(layers, layer)
    elif 0 <= layer < len(layers):
        name, found = f"Layer {layer}", layers[layer]
    else:
        raise ValueError(f"Layer {layer} is not in the model's `kv_layers`, which has {len(layers)} entries.")

    expected = rows, found.kv_heads, found.head_size
    for argument, array in {"k": k, "v": v}.items():
        if array.shape != expected:
            raise ValueError(
                f"{name}: for {rows} tokens and {found}, `{argument}` must be {list(expected)}, "
                f"got {list(array.shape)}."
            )
    if q.ndim != 3 or q.shape[::2] != expected[::2] or q.shape[1] % found.kv_heads:
        raise ValueError(
            f"{name}: for {rows} tokens and {found}, `q` must be "
            f"[{rows}, a multiple of {found.kv_heads}, {found.head_size}], got {list(q.shape)}."
        )
    if not (q.dtype == k.dtype == v.dtype and q.dtype.name in _HEAD_DTYPES):
        raise ValueError(
            f"{name}: `q`, `k` and `v` must have the same dtype, one of {', '.join(_HEAD_DTYPES)}, "
            f"got {q.dtype}, {k.dtype} and {v.dtype}."
        )
    return found


def window_size(layer: KVLayer) -> tuple[int, int]:
    """The window as FlashAttention gives it, which does not count the query."""
    return (min(layer.window, 2**31) - 1, 0) if layer.window else (-1, -1)


def _any_of_alike(layers: Sequence[KVLayer], layer: Any) -> KVLayer:
    if not (isinstance(layer, jax.Array) and layer.ndim == 0 and layer.dtype.kind in "iu"):
        raise ValueError(f"`layer` must be an int or a traced integer scalar, got {layer!r:.200}.")
    for index, each in enumerate(layers):
        if each != layers[0]:
            raise ValueError(
                "`layer` can be traced only if all `kv_layers` are alike. "
                f"Layer 0 is {layers[0]}, and layer {index} is {each}."
            )
    return layers[0]


def _require_positive(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r:.200}.")
