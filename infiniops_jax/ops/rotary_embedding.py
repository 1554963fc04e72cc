from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Axes, Batch, Example, NoneForRefs, Operand, Operator, row_axes, sharded
from infiniops_jax.ops._checks import Checks
from infiniops_jax.ops._folding import Pool
from infiniops_jax.ops._indexing import in_range, take_or_nan
from infiniops_jax.ops._rotary import rotate_pairs


def rotary_embedding(
    positions: Operand,
    query: Operand,
    key: Operand | None,
    head_size: int,
    cos_sin_cache: Operand,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
    *,
    implementation: str | None = None,
) -> tuple[jax.Array, Any] | NoneForRefs:
    """Rotate pairs of channels by each token's position, as vLLM's `rotary_embedding` does.

    A pair `(x, y)` becomes `(x * cos - y * sin, y * cos + x * sin)`, in float32, rounded once.
    `query` and `key` are overwritten in place if they are Refs, are donated, or have no later use
    inside `jit`.

    Args:
        positions: `[tokens]` or `[batch, tokens]`. A traced position past the table gives NaN.
        query: After the axes of `positions`, `[heads * head_size]` or `[heads, head_size]`.
        key: The same with the KV heads, in the dtype of `query`; or `None`.
        head_size: Static under `jit`, as are the three options after `cos_sin_cache`.
        cos_sin_cache: `[max_position, R]`: `R / 2` cosines, then `R / 2` sines, in any float dtype.
        is_neox: Pair `i` is channels `(i, i + R / 2)` if true, else `(2 * i, 2 * i + 1)`.
        rope_dim_offset: Where the `R` channels start in each head. The others stay as they are.
        inverse: Rotate the other way.
        implementation: Who runs it. `None` picks the best one for the device.

    Returns:
        The new `(query, key)`, where `key` is `None` if it was. `None` if they are Refs.
    """
    check = Checks("rotary_embedding")
    head_size = check.static_int("head_size", head_size)
    offset = check.static_int("rope_dim_offset", rope_dim_offset)
    table = check.floats("cos_sin_cache", cos_sin_cache)
    check.shape("cos_sin_cache", table, ("max_position", "rotary_width"))
    width = table.shape[1]
    check.require(
        width > 0 and width % 2 == 0, f"`cos_sin_cache` must have an even width above 0, got {width}"
    )
    check.require(
        0 <= offset <= head_size - width,
        f"{width} channels from `rope_dim_offset` {offset} on must fit in `head_size`, got {head_size}",
    )
    where = check.indices("positions", positions)
    tokens = where.array.shape
    check.require(
        len(tokens) in (1, 2), f"`positions` must be [tokens] or [batch, tokens], got {list(tokens)}"
    )
    query = check.floats("query", query)
    heads = _count_heads(check, "query", query, tokens, head_size)
    if key is not None:
        key = check.floats("key", key, query.dtype)
        kv_heads = _count_heads(check, "key", key, tokens, head_size)
        check.require(
            kv_heads > 0 and heads % kv_heads == 0,
            f"the heads of `query` must be a multiple of the {kv_heads} of `key`, got {heads}",
        )
    check.in_range("positions", where.values, 0, table.shape[0] - 1)
    results = _OPERATOR(
        implementation,
        {"positions": where.array, "query": query, "key": key, "cos_sin_cache": table},
        written=("query",) if key is None else ("query", "key"),
        head_size=head_size,
        is_neox=check.static_flag("is_neox", is_neox),
        rope_dim_offset=offset,
        inverse=check.static_flag("inverse", inverse),
    )
    if not results:
        return None
    return results[0], None if key is None else results[1]


def _count_heads(check: Checks, name: str, array: jax.Array, tokens: tuple[int, ...], head_size: int) -> int:
    if array.ndim > len(tokens) + 1:
        check.shape(name, array, (*tokens, "heads", head_size))
        return array.shape[-2]
    check.shape(name, array, (*tokens, "heads * head_size"))
    heads, rest = divmod(array.shape[-1], head_size)
    check.require(
        rest == 0, f"the last axis of `{name}` must be a multiple of {head_size}, got {array.shape[-1]}"
    )
    return heads


def _definition(
    positions: jax.Array,
    query: jax.Array,
    key: jax.Array | None,
    cos_sin_cache: jax.Array,
    head_size: int,
    is_neox: bool,
    rope_dim_offset: int,
    inverse: bool,
) -> list[jax.Array]:
    cos, sin = jnp.split(take_or_nan(cos_sin_cache, positions[..., None]).astype(jnp.float32), 2, -1)
    sin = -sin if inverse else sin
    known = in_range(positions, len(cos_sin_cache))[..., None, None]

    def rotate(array: jax.Array) -> jax.Array:
        count = array.shape[-2] if array.ndim > positions.ndim + 1 else array.shape[-1] // head_size
        heads = rotate_pairs(
            array.reshape(*positions.shape, count, head_size), cos, sin, is_neox, rope_dim_offset
        )
        return jnp.where(known, heads, jnp.nan).reshape(array.shape)

    return [rotate(array) for array in (query, key) if array is not None]


def _axes(positions: Any, query: Any, key: Any, head_size: int, **_: Any) -> Axes:
    tokens = row_axes(positions.ndim)
    names, counts = {}, {}
    for name, array in (("query", query), ("key", key)):
        if array is not None:
            heads, is_flat = f"{name}_heads", array.ndim == positions.ndim + 1
            names[name] = (*tokens, heads) if is_flat else (*tokens, heads, None)
            counts[heads] = array.shape[-1] // head_size if is_flat else array.shape[-2]
    return Axes({**names, "positions": tokens}, counts=counts)


def _batched(batch: Batch) -> list[jax.Array] | None:
    if not (pool := Pool.of(batch, "cos_sin_cache")):
        return None
    positions = pool.locate(batch.stacked("positions"))
    if positions.ndim == 2:
        return batch.bind(
            positions=positions, query=batch.stacked("query"), key=batch.stacked("key"), **pool.operands
        )
    positions = jax.lax.collapse(positions, 0, 2)
    results = batch.bind(
        positions=positions, query=batch.joined("query"), key=batch.joined("key"), **pool.operands
    )
    return [batch.parted(result) for result in results]


_EXAMPLES = {
    "rotary": Example(
        lambda d: {
            "positions": d.ints(9, 2, 3),
            "query": d.floats(2, 3, 4 * d.head_size),
            "key": d.floats(2, 3, 2, d.head_size),
            "cos_sin_cache": d.floats(9, d.head_size),
            "head_size": d.head_size,
            "is_neox": True,
        },
        {"positions": sharded(data=0), "query": sharded(data=0, model=2), "key": sharded(data=0, model=2)},
        written=("query", "key"),
    ),
    "rotary_one_key_head": Example(
        lambda d: {
            "positions": d.ints(9, 4),
            "query": d.floats(4, 2, d.head_size),
            "key": d.floats(4, d.head_size),
            "cos_sin_cache": d.floats(9, d.head_size // 2),
            "head_size": d.head_size,
            "is_neox": False,
        },
        {"positions": sharded(data=0), "query": sharded(data=0, model=1), "key": sharded(data=0)},
        written=("query", "key"),
    ),
}

_OPERATOR = Operator(
    "rotary_embedding",
    _definition,
    axes=_axes,
    batched=_batched,
    ignores={"query": ("key",), "key": ("query",)},
    examples=_EXAMPLES,
)
