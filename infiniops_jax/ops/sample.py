import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax._primitive import (
    Axes,
    Batch,
    Example,
    Operand,
    Operator,
    is_ref,
    is_tracing,
    read,
    row_axes,
    sharded,
)
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._draw import as_threefry, draw

_OPTIONS = ("temperature", "top_k", "top_p")
_MOST_TOKENS = 2**31 - 1 - 4096  # `ExpectCountFits`.
_FLOAT32 = np.finfo(np.float32)


def sample(
    logits: Operand,
    key: Operand,
    *,
    temperature: Operand = 1.0,
    top_k: Operand = 0,
    top_p: Operand = 1.0,
    implementation: str | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Draw one token from each row of logits, after temperature, then top-k, then top-p.

    Each option is a scalar or one value a row, and may be traced. Ties go to the lowest index. A row
    whose largest logit is NaN or infinite, or that has a traced bad option, gives `argmax`'s token and a
    log-probability of NaN.

    Args:
        logits: `[..., vocabulary]`, in float32, float16 or bfloat16. -inf rules a token out.
        key: One key a row, or one key, which is split into those. Typed keys or raw uint32 data.
        temperature: Divides the logits. 0 is `argmax`.
        top_k: Keeps exactly this many tokens. 0 is off, and 1 is `argmax`.
        top_p: Keeps the fewest tokens that have this fraction of the remaining mass. 1 is off.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        `(token_ids, logprobs)`, one of each a row. The ids are int32, or int64 with x64 on. `logprobs`
        is float32, and is each chosen token's log-probability under the raw logits.
    """
    check = Checks("sample")
    logits = read(check.floats("logits", logits))
    check.require(
        logits.ndim > 0 and 0 < logits.shape[-1] <= _MOST_TOKENS,
        f"`logits` must be [..., vocabulary], with 1 to {_MOST_TOKENS} tokens, got {list(logits.shape)}",
    )
    rows = logits.shape[:-1]
    counts = check.indices("top_k", top_k)
    if counts.values is not None:
        _require_all(check, "top_k", counts.values, "at least 0", lambda k: k >= 0)
    options = {
        "temperature": _real_option(check, "temperature", temperature, "at least 0", lambda t: t >= 0),
        "top_k": counts.array,
        "top_p": _real_option(check, "top_p", top_p, "above 0 and at most 1", lambda p: (p > 0) & (p <= 1)),
    }
    for name, option in options.items():
        check.require(
            option.shape in ((), rows),
            f"`{name}` must be a scalar or one value a row, {list(rows)}, got {list(option.shape)}",
        )
    operands = {"logits": logits, "key": _row_keys(check, key, rows), **options}
    dtype = jax.dtypes.canonicalize_dtype(jnp.int64)
    token_ids, logprobs = _OPERATOR(implementation, operands, dtype=dtype.name)
    return token_ids, logprobs


def _require_all(check: Checks, name: str, values: np.ndarray, need: str, test: Callable[[Any], Any]) -> None:
    if (bad := values[~test(values)]).size:
        check.require(False, f"`{name}` must be {need}, got {bad[0]}")


def _real_option(check: Checks, name: str, value: Any, need: str, test: Callable[[Any], Any]) -> jax.Array:
    on_host = isinstance(value, np.ndarray | np.generic | numbers.Number)
    array = np.asarray(value) if on_host else read(check.array(name, value))
    is_real = jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)
    check.require(is_real, f"`{name}` must be a float or an integer, got {array.dtype}", TypeError)
    if on_host or not (isinstance(array, jax.core.Tracer) or is_tracing()):
        values = np.asarray(array).astype(np.float64)
        _require_all(check, name, values, need, test)
        if on_host:  # A good value stays good in float32.
            array = np.where(values > 0, values.clip(_FLOAT32.tiny, _FLOAT32.max), 0)
    return jnp.asarray(array, jnp.float32)


def _row_keys(check: Checks, key: Any, rows: tuple[int, ...]) -> jax.Array:
    """Two words for each row."""
    need = "a JAX random key, or uint32 data of 2 or 4 words a key"
    is_array = is_ref(key) or isinstance(key, jax.Array | np.ndarray)
    check.require(is_array, f"`key` must be {need}, got {type(key).__name__}", TypeError)
    key = read(check.array("key", key))
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        is_raw = key.dtype == jnp.uint32 and key.shape[-1:] in ((2,), (4,))
        check.require(is_raw, f"`key` must be {need}, got {key.dtype} {list(key.shape)}", TypeError)
        key = as_threefry(key) if key.shape[-1] == 2 else jax.random.wrap_key_data(key, impl="rbg")
    check.require(
        key.shape in ((), rows), f"`key` must be one key or one a row, {list(rows)}, got {list(key.shape)}"
    )
    # Only a key's words are used: under `vmap`, what an rbg key draws depends on the others.
    words = _for_rows(_two_words, key.ndim)(jax.random.key_data(key))
    return words if key.shape == rows else jax.random.key_data(jax.random.split(as_threefry(words), rows))


def _two_words(words: jax.Array) -> jax.Array:
    if words.shape == (2,):
        return words
    key = as_threefry(jnp.zeros_like(words, shape=2))
    for word in words.ravel():
        key = jax.random.fold_in(key, word)
    return jax.random.key_data(key)


def _for_rows(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    return jax.vmap(_for_rows(function, rank - 1)) if rank else function


def _outputs(logits: Any, dtype: str, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(logits.shape[:-1], each) for each in (dtype, "float32")]


def _definition(logits: jax.Array, key: jax.Array, dtype: str, **options: jax.Array) -> list[jax.Array]:
    rows = logits.shape[:-1]
    by_row = (jnp.broadcast_to(options[name], rows) for name in _OPTIONS)
    token_ids, logprobs = _for_rows(draw, len(rows))(logits, key, *by_row)
    return [token_ids.astype(dtype), logprobs]


def _axes(logits: Any, **_: Any) -> Axes:
    rows = row_axes(logits.ndim - 1)
    return Axes({"logits": (*rows, None), "key": (*rows, None)} | dict.fromkeys(_OPTIONS, rows), [rows, rows])


def _batched(batch: Batch) -> list[jax.Array]:
    logits = batch.stacked("logits")
    options = {name: batch.broadcastable(name, logits.ndim - 1) for name in _OPTIONS}
    return batch.bind(logits=logits, key=batch.stacked("key"), **options)


_EXAMPLES = {
    "sample": Example(
        lambda d: {
            "logits": d.floats(4, 2, 1000),
            "key": d.ints(2**31, 4, 2, 2).astype(np.uint32),
            "temperature": d.positive(4, 2),
            "top_k": d.ints(40, 4, 2),
            "top_p": d.positive(),
        },
        dict.fromkeys(("logits", "key", "temperature", "top_k"), sharded(data=0, model=1)),
        (sharded(data=0, model=1),) * 2,
    ),
    "sample_one_key": Example(
        lambda d: {"logits": d.floats(4, 20), "key": d.ints(2**31, 2).astype(np.uint32), "top_p": 0.9},
        {"logits": sharded(data=0)},
        (sharded(data=0),) * 2,
    ),
}

_OPERATOR = Operator("sample", _definition, _outputs, axes=_axes, batched=_batched, examples=_EXAMPLES)
