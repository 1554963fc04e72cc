"""Products in which each row belongs to a group, as loops over tiles of one group's rows.

`ids` has each row's group, or -1 for none. The rows are in at most `groups` different groups.
No sum joins two groups, so a NaN stays in its own, and none depends on the order of a scatter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import vary_alike
from infiniops_jax.ops import _packing
from infiniops_jax.ops._packing import ceil_div

_ROW_MULTIPLE, _MOST_TILE_ROWS = 8, 1024
# A step takes several tiles, since a GPU idles between steps. It copies a matrix for each.
_MOST_STEP_TILES, _MOST_STEP_WEIGHTS = 8, 2**25


class _Tiles(NamedTuple):
    rows: jax.Array  # [steps, tiles, rows]. Places that no row fills are out of range.
    groups: jax.Array  # [steps, tiles], in order. Empty tiles repeat the last group.
    used_steps: jax.Array


def _lay_out(ids: jax.Array, groups: int, matrix_size: int) -> _Tiles:
    """A tile is about as long as the mean group, so padding at most doubles long groups' work."""
    count = len(ids)
    tile_rows = min(count, _MOST_TILE_ROWS, _ROW_MULTIPLE * ceil_div(count, _ROW_MULTIPLE * groups))
    most_tiles = min(count, groups + (count - 1) // tile_rows)
    step_tiles = max(1, min(_MOST_STEP_TILES, _MOST_STEP_WEIGHTS // matrix_size, count, groups // 2))
    tiles = step_tiles * ceil_div(most_tiles, step_tiles)

    places = jnp.arange(count, dtype=jnp.int32)
    ids, order = jax.lax.sort(vary_alike([ids, places]), num_keys=1, is_stable=True)
    in_tile = (places - jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1), places, 0))) % tile_rows
    starts = (ids >= 0) & (in_tile == 0)
    tile = jnp.where(ids >= 0, jnp.cumsum(starts, dtype=jnp.int32) - 1, tiles)
    rows = jnp.full((tiles, tile_rows), count, jnp.int32).at[tile, in_tile].set(order, mode="drop")
    chosen = jnp.full(tiles, ids[-1]).at[jnp.where(starts, tile, tiles)].set(ids, mode="drop")
    used_steps = (starts.sum(dtype=jnp.int32) + step_tiles - 1) // step_tiles
    return _Tiles(rows.reshape(-1, step_tiles, tile_rows), chosen.reshape(-1, step_tiles), used_steps)


def _loop(tiles: _Tiles, step: Callable[..., Any], *start: jax.Array) -> Any:
    def body(index: jax.Array, carry: Any) -> Any:
        return step(tiles.rows[index], tiles.groups[index], *carry)

    *carry, steps = vary_alike([*start, tiles.used_steps])
    return jax.lax.fori_loop(0, steps, body, tuple(carry))


def _take(array: jax.Array, indices: jax.Array) -> jax.Array:
    # XLA:CPU gathers bfloat16 through float32. Outside the loop, it would widen the whole array for that.
    array, indices = jax.lax.optimization_barrier((array, indices))
    return array.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _dot(subscripts: str, left: jax.Array, right: jax.Array, is_exact: bool) -> jax.Array:
    precision = "highest" if is_exact else None  # The default is TF32 on a GPU, which 16 bits fit in.
    dtype = jnp.promote_types(left.dtype, right.dtype)
    left, right = left.astype(dtype), right.astype(dtype)
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


def multiply_rows(
    a: jax.Array,
    b: jax.Array,
    ids: jax.Array,
    scales: jax.Array | None = None,
    *,
    groups: int,
    trans_b: bool,
    matrix: tuple[int, int],
    dtype: Any,
) -> jax.Array:
    """`a[r] @ b[ids[r]]` for each row, or zeros. With `scales`, `b` holds packed matrices of that shape."""
    out = jnp.zeros((len(a), matrix[not trans_b]), jnp.float32)
    if not (a.size and b.size):
        return out.astype(dtype)

    def step(rows: jax.Array, chosen: jax.Array, out: jax.Array) -> tuple[jax.Array]:
        weights = _take(b, chosen)
        if scales is not None:
            weights = _packing.dequantize(weights, _take(scales, chosen))[:, : matrix[0], : matrix[1]]
        is_exact = a.dtype == jnp.float32 and b.dtype.itemsize == 4
        y = _dot("trk,tnk->trn" if trans_b else "trk,tkn->trn", _take(a, rows), weights, is_exact)
        return (out.at[rows].set(y, mode="drop"),)

    return _loop(_lay_out(ids, groups, matrix[0] * matrix[1]), step, out)[0].astype(dtype)


def sum_outer_products(
    a: jax.Array, b: jax.Array, ids: jax.Array, groups: int, count: int, dtype: Any
) -> jax.Array:
    """For each of `count` groups, the sum of `outer(a[r], b[r])` over its rows."""
    # XLA:CPU would widen all of a bfloat16 array for each update.
    out = jnp.zeros((count, a.shape[1], b.shape[1]), jnp.uint16 if dtype == jnp.bfloat16 else dtype)
    if not (out.size and len(ids)):
        return jnp.zeros(out.shape, dtype)

    def add(carry: Any, tile: Any) -> Any:
        (out, total, last), (group, part) = carry, tile
        total = jnp.where(group == last, total + part, part)
        stored = jax.lax.bitcast_convert_type(total.astype(dtype), out.dtype)
        return (jax.lax.dynamic_update_index_in_dim(out, stored, group, 0), total, group), None

    def step(rows: jax.Array, chosen: jax.Array, *carry: jax.Array) -> Any:
        parts = _dot("trm,trn->tmn", _take(a, rows), _take(b, rows), a.dtype == b.dtype == jnp.float32)
        return jax.lax.scan(add, carry, (chosen, parts))[0]

    total = jnp.zeros(out.shape[1:], jnp.float32)
    out, *_ = _loop(_lay_out(ids, groups, total.size), step, out, total, jnp.int32(-1))
    return jax.lax.bitcast_convert_type(out, dtype)
