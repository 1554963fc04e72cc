import jax
from jax.typing import ArrayLike

from infiniops_jax._primitive import Operator
from infiniops_jax.ops._attention import PAGED_AXES, check_keys_and_values
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._indexing import put_or_drop

_CACHE_DTYPES = ("auto", "fp8", "fp8_e4m3", "fp8_e5m2")


def reshape_and_cache_flash(
    key: ArrayLike,
    value: ArrayLike,
    key_cache: ArrayLike,
    value_cache: ArrayLike,
    slot_mapping: ArrayLike,
    kv_cache_dtype: str = "auto",
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    *,
    layer: ArrayLike | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Store tokens in a paged cache, as vLLM's `reshape_and_cache_flash` does.

    Token `t` goes to `cache[slot // page_size, slot % page_size]`, where `slot = slot_mapping[t]`.
    Donate the caches, and they change in place.

    Args:
        key: `[tokens, kv_heads, head_size]`, in the dtype of the caches.
        value: As `key`.
        key_cache: `[pages, page_size, kv_heads, head_size]`, in float32, float16 or bfloat16.
        value_cache: As `key_cache`.
        slot_mapping: `[n]`, for the first `n` tokens. A negative slot is padding, and stores nothing.
        kv_cache_dtype: `"auto"`. The fp8 formats are not implemented yet.
        k_scale: For fp8 caches, as is `v_scale`. `"auto"` ignores them.
        layer: Says that the caches have a leading layer axis, and picks one. It may be traced.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        The new `(key_cache, value_cache)`.
    """
    check = Checks("reshape_and_cache_flash")
    check.require(
        kv_cache_dtype in _CACHE_DTYPES,
        f"`kv_cache_dtype` must be one of {_CACHE_DTYPES}, got {kv_cache_dtype!r}",
    )
    check.not_built(**{f"kv_cache_dtype={kv_cache_dtype!r}": kv_cache_dtype != "auto"})
    key_cache, value_cache, layer = check_keys_and_values(
        check, PAGED_AXES, layer, key_cache=key_cache, value_cache=value_cache
    )
    pages, page_size, kv_heads, head_size = key_cache.shape[-4:]
    key, value = check.floats("key", key, key_cache.dtype), check.floats("value", value, key_cache.dtype)
    check.shape("key", key, ("tokens", kv_heads, head_size))
    check.shape("value", value, key.shape)
    slots = check.indices("slot_mapping", slot_mapping)
    check.shape("slot_mapping", slots.array, ["tokens"])
    check.require(
        len(slots.array) <= len(key),
        f"`slot_mapping` must have at most the {len(key)} tokens of `key`, got {len(slots.array)}",
    )
    if slots.values is not None:
        check.in_range("slot_mapping", slots.values[slots.values >= 0], 0, pages * page_size - 1)
    key_cache, value_cache = _OPERATOR(
        implementation,
        {
            "key": key,
            "value": value,
            "key_cache": key_cache,
            "value_cache": value_cache,
            "slot_mapping": slots.array,
            "layer": layer,
        },
        written=("key_cache", "value_cache"),
    )
    return key_cache, value_cache


def _definition(
    key: jax.Array,
    value: jax.Array,
    key_cache: jax.Array,
    value_cache: jax.Array,
    slot_mapping: jax.Array,
    layer: jax.Array | None,
) -> list[jax.Array]:
    page, offset = divmod(slot_mapping, max(key_cache.shape[-3], 1))
    return [
        put_or_drop(cache, tokens[: len(slot_mapping)], layer, page, offset)
        for tokens, cache in ((key, key_cache), (value, value_cache))
    ]


_OPERATOR = Operator("reshape_and_cache_flash", _definition)
