from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Axes, Batch, Example, NoneForRefs, Operand, Operator, as_result, sharded
from infiniops_jax.ops import _fp8
from infiniops_jax.ops._attention import BY_HEAD, PAGED_AXES, check_keys_and_values, check_tokens
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._folding import Pool
from infiniops_jax.ops._indexing import put_or_drop

_NAMED_DTYPES = {"float16": jnp.dtype(jnp.float16), "bfloat16": jnp.dtype(jnp.bfloat16), **_fp8.FORMATS}
_CACHE_DTYPES = ("auto", *_NAMED_DTYPES)
_TOKENS, _CACHES, _SCALES = ("key", "value"), ("key_cache", "value_cache"), ("k_scale", "v_scale")


def reshape_and_cache_flash(
    key: Operand,
    value: Operand,
    key_cache: Operand,
    value_cache: Operand,
    slot_mapping: Operand,
    kv_cache_dtype: str = "auto",
    k_scale: Operand | None = None,
    v_scale: Operand | None = None,
    *,
    layer: Operand | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array] | NoneForRefs:
    """Store tokens in a paged cache, as vLLM's `reshape_and_cache_flash` does.

    Token `t` goes to `cache[slot // page_size, slot % page_size]`, where `slot = slot_mapping[t]`.
    The caches change in place if they are donated, or Refs.

    Args:
        key: `[tokens, kv_heads, head_size]`, in the dtype of the caches unless they are fp8.
        value: As `key`.
        key_cache: `[pages, page_size, kv_heads, head_size]`, in float32, float16, bfloat16 or fp8.
        value_cache: As `key_cache`.
        slot_mapping: `[n]`, for the first `n` tokens. A negative slot is padding, and stores nothing.
        kv_cache_dtype: `"fp8"` or `"fp8_e4m3"` for `float8_e4m3fn` caches, `"fp8_e5m2"` for
            `float8_e5m2`, and `"auto"` for the others. 16-bit caches also take `"float16"` or `"bfloat16"`,
            whichever they are.
        k_scale: An fp8 cache stores `key / k_scale`, saturated. A scalar, or float32 `[kv_heads]`. 1 by
            default.
        v_scale: The same for the values. Other caches ignore both.
        layer: Says that the caches have a leading layer axis, and picks one. It may be traced.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        The new `(key_cache, value_cache)`, or `None` if they are Refs.
    """
    check = Checks("reshape_and_cache_flash")
    check.require(
        kv_cache_dtype in _CACHE_DTYPES,
        f"`kv_cache_dtype` must be one of {_CACHE_DTYPES}, got {kv_cache_dtype!r}",
    )
    key_cache, value_cache, layer = check_keys_and_values(
        check, PAGED_AXES, layer, key_cache=key_cache, value_cache=value_cache
    )
    pages, page_size, kv_heads, head_size = key_cache.shape[-4:]
    names = [] if _fp8.is_fp8(key_cache) else ["auto"]
    names += [name for name, dtype in _NAMED_DTYPES.items() if dtype == key_cache.dtype]
    check.require(
        kv_cache_dtype in names,
        f"`kv_cache_dtype` must be {' or '.join(map(repr, names))} for {key_cache.dtype} caches, "
        f"got {kv_cache_dtype!r}",
    )
    key = check_tokens(check, "key", key, key_cache)
    value = check.floats("value", value, key.dtype)
    check.shape("key", key, ("tokens", kv_heads, head_size))
    check.shape("value", value, key.shape)
    slots = check.indices("slot_mapping", slot_mapping)
    check.shape("slot_mapping", slots.array, ["tokens"])
    check.require(
        len(slots.array) <= key.shape[0],
        f"`slot_mapping` must have at most the {key.shape[0]} tokens of `key`, got {len(slots.array)}",
    )
    if slots.values is not None:
        check.in_range("slot_mapping", slots.values[slots.values >= 0], 0, pages * page_size - 1)
    results = _OPERATOR(
        implementation,
        {
            "key": key,
            "value": value,
            "key_cache": key_cache,
            "value_cache": value_cache,
            "slot_mapping": slots.array,
            "layer": layer,
            **_fp8.check_scales(check, key_cache, k_scale, v_scale),
        },
        written=_CACHES,
    )
    return as_result(results)


def _definition(
    key: jax.Array,
    value: jax.Array,
    key_cache: jax.Array,
    value_cache: jax.Array,
    slot_mapping: jax.Array,
    layer: jax.Array | None,
    k_scale: jax.Array | None,
    v_scale: jax.Array | None,
) -> list[jax.Array]:
    page, offset = divmod(slot_mapping, max(key_cache.shape[-3], 1))
    return [
        put_or_drop(cache, _fp8.as_stored(tokens[: len(slot_mapping)], cache, scale), layer, page, offset)
        for tokens, cache, scale in ((key, key_cache, k_scale), (value, value_cache, v_scale))
    ]


def _axes(**_: Any) -> Axes:
    # Not the tokens: a slot may be in any page, so each copy of a cache must see them all.
    heads = dict.fromkeys((*_CACHES, *_TOKENS), BY_HEAD)
    return Axes(heads | dict.fromkeys(_SCALES, ("heads",)))


def _batched(batch: Batch) -> list[jax.Array] | None:
    page_size = batch["key_cache"].shape[-3]
    if batch.maps("layer", *_SCALES):
        return None
    if not (pool := Pool.of(batch, *_CACHES, slots_per_item=page_size)):
        return None
    slots = pool.locate(batch.stacked("slot_mapping"), page_size)
    tokens = {name: jax.lax.collapse(batch.stacked(name)[:, : slots.shape[1]], 0, 2) for name in _TOKENS}
    caches = batch.bind(slot_mapping=slots.ravel(), **tokens, **pool.operands)
    return [cache.reshape(batch["key_cache"].shape) for cache in caches]


_EXAMPLES = {
    "cache_write": Example(
        lambda d: {
            **{name: d.floats(6, 2, d.head_size) for name in _TOKENS},
            **{
                name: d.floats(2, 5, d.page_size, 2, d.head_size, dtype=jnp.float8_e4m3fn) for name in _CACHES
            },
            "slot_mapping": d.distinct(5 * d.page_size, 4),
            **{name: d.positive(2) for name in _SCALES},
            "layer": d.ints(2),
            "kv_cache_dtype": "fp8",
        },
        dict.fromkeys(_TOKENS, sharded(model=1))
        | dict.fromkeys(_CACHES, sharded(model=3))
        | dict.fromkeys(_SCALES, sharded(model=0)),
        written=_CACHES,
    ),
    "cache_write_16_bit": Example(
        lambda d: {
            **{name: d.floats(6, 2, d.head_size) for name in _TOKENS},
            **{name: d.floats(5, d.page_size, 2, d.head_size) for name in _CACHES},
            "slot_mapping": d.distinct(5 * d.page_size, 6),
        },
        dict.fromkeys(_TOKENS, sharded(model=1)) | dict.fromkeys(_CACHES, sharded(model=2)),
        written=_CACHES,
    ),
}

_OPERATOR = Operator(
    "reshape_and_cache_flash", _definition, axes=_axes, batched=_batched, resident=_CACHES, examples=_EXAMPLES
)
