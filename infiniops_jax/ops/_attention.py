"""The checks that the attention operators and the cache write have in common."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.ops import _fp8
from infiniops_jax.ops._checks import FLOAT_DTYPES, Checks, Indices
from infiniops_jax.ops._indexing import MAX_INDEX

MAX_HEAD_SIZE = 256
PAGED_AXES = ("pages", "page_size", "kv_heads", "head_size")
# Query heads and KV heads have one name, so each device gets whole groups.
BY_HEAD = ("heads", None)
NO_LIMIT = -1
CHECKPOINT_NAME = "flash_attn"  # What a `jax.checkpoint` policy calls the output and the LSE.
_MAX_SOFTCAP = 1e20  # The kernels divide by it in float32.
_CACHE_DTYPES = (*FLOAT_DTYPES, *dict.fromkeys(_fp8.FORMATS.values()))


def check_keys_and_values(
    check: Checks, axes: tuple[str, ...], layer: Any, **pair: Any
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """K and V, given by their arguments' names, and the `layer=` that picks from them."""
    (k_name, k), (v_name, v) = pair.items()
    k = check.of_dtype(k_name, check.array(k_name, k), _CACHE_DTYPES)
    v = check.floats(v_name, v, k.dtype)
    check.shape(k_name, k, axes if layer is None else ("layers", *axes))
    check.shape(v_name, v, k.shape)
    return k, v, check.layer(layer, k_name, k)


def check_tokens(check: Checks, name: str, tokens: Any, cache: jax.Array) -> jax.Array:
    """Floats in the dtype of the cache, or in any if that is fp8."""
    return check.floats(name, tokens, None if _fp8.is_fp8(cache) else cache.dtype)


def check_queries(check: Checks, q: Any, leading_axes: tuple[int | str, ...], k: jax.Array) -> jax.Array:
    kv_heads, head_size = k.shape[-2:]
    q = check_tokens(check, "q", q, k)
    check.shape("q", q, (*leading_axes, "heads", head_size))
    check.require(
        0 < head_size <= MAX_HEAD_SIZE, f"the head size must be from 1 to {MAX_HEAD_SIZE}, got {head_size}"
    )
    check.require(
        kv_heads > 0 and q.shape[-2] % kv_heads == 0,
        f"the heads of `q` must be a multiple of the {kv_heads} KV heads, got {q.shape[-2]}",
    )
    return q


def check_scores(
    check: Checks, q: jax.Array, softmax_scale: Any, causal: Any, window_size: Any, softcap: Any
) -> dict[str, Any]:
    """The options that say how scores are made and masked. A causal mask is a window."""
    is_pair = isinstance(window_size, tuple | list) and len(window_size) == 2
    check.require(is_pair, f"`window_size` must be (left, right), got {window_size!r}", TypeError)
    left, right = (
        min(max(check.static_int("window_size", bound), NO_LIMIT), MAX_INDEX) for bound in window_size
    )
    softcap = check.static_float("softcap", softcap)
    check.require(0 <= softcap <= _MAX_SOFTCAP, f"`softcap` must be from 0 to {_MAX_SOFTCAP}, got {softcap}")
    scale = (
        q.shape[-1] ** -0.5 if softmax_scale is None else check.static_float("softmax_scale", softmax_scale)
    )
    return {
        "softmax_scale": scale,
        "softcap": softcap,
        "window_left": left,
        "window_right": 0 if check.static_flag("causal", causal) else right,
    }


def check_training_options(
    check: Checks, dropout_p: Any, deterministic: Any, return_attn_probs: Any
) -> dict[str, Any]:
    """Those of the two operators that have a backward pass."""
    check.require(check.static_float("dropout_p", dropout_p) == 0, f"`dropout_p` must be 0, got {dropout_p}")
    return {
        "return_lse": check.static_flag("return_attn_probs", return_attn_probs),
        "deterministic": check.static_flag("deterministic", deterministic),
    }


def is_local(window_left: int, window_right: int, **_: Any) -> bool:
    """Whether these options have a window or a causal mask."""
    return max(window_left, window_right) != NO_LIMIT


def check_slopes(check: Checks, alibi_slopes: Any, batch: int, heads: int) -> jax.Array | None:
    if alibi_slopes is None:
        return None
    slopes = check.floats("alibi_slopes", alibi_slopes, jnp.float32)
    check.require(
        slopes.shape in ((heads,), (batch, heads)),
        f"`alibi_slopes` must be [{heads}] or [{batch}, {heads}], got {list(slopes.shape)}",
    )
    return slopes


def check_block_table(check: Checks, block_table: Any, batch: int) -> Indices:
    table = check.indices("block_table", block_table)
    check.shape("block_table", table.array, (batch, "max_pages"))
    return table


def first_keys(queries: Any, keys: np.ndarray, window_left: int) -> np.ndarray:
    """The first key of each sequence that some query sees."""
    return np.zeros_like(keys) if window_left == NO_LIMIT else np.maximum(keys - queries - window_left, 0)


def check_used_pages(
    check: Checks, table: Indices, starts: np.ndarray, ends: np.ndarray, cache: jax.Array
) -> None:
    """Each row uses its keys from `starts` up to `ends`."""
    if table.values is not None:
        pages, page_size = cache.shape[-4:-2]
        page_starts = np.arange(table.values.shape[1]) * page_size
        used = np.maximum(page_starts, starts[:, None]) < np.minimum(page_starts + page_size, ends[:, None])
        check.in_range("block_table", table.values[used], 0, pages - 1)
