"""The product that defines `grouped_mm` and `fused_experts`, with its derivatives.

JAX's own derivative of a loop over tiles would add a whole array of weights at every tile.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from infiniops_jax._primitive import Bilinear
from infiniops_jax.ops import _packing, _tiles


def grouped_product(
    a: jax.Array, b: jax.Array, ids: jax.Array, groups: int, trans_b: bool, dtype: DTypeLike
) -> jax.Array:
    """`a[r] @ b[ids[r]]` for each row, or zeros if the id is -1. At most `groups` ids differ."""
    return _PRODUCT(a, b, ids, groups=groups, trans_b=trans_b, matrix=b.shape[1:], dtype=jnp.dtype(dtype))


def quantized_grouped_product(
    a: jax.Array,
    values: jax.Array,
    scales: jax.Array,
    ids: jax.Array,
    groups: int,
    matrix: tuple[int, int],
    dtype: DTypeLike,
) -> jax.Array:
    """The same with `trans_b`, for packed weights that are each `matrix` without their padding."""
    options = {"groups": groups, "trans_b": True, "matrix": matrix, "dtype": jnp.dtype(dtype)}

    @jax.custom_jvp
    def product(a: jax.Array, values: jax.Array, ids: jax.Array, scales: jax.Array) -> jax.Array:
        return _PRODUCT(a, values, ids, scales, **options)

    def with_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (a, values, ids, scales), (a_dot, _, _, scales_dot) = primals, tangents
        terms = [] if isinstance(a_dot, SymbolicZero) else [_PRODUCT(a_dot, values, ids, scales, **options)]
        if not isinstance(scales_dot, SymbolicZero):  # Only this takes a dense array of all the weights.
            _, b_dot = jax.jvp(lambda table: _packing.dequantize(values, table), [scales], [scales_dot])
            terms.append(_PRODUCT(a, b_dot[:, : matrix[0], : matrix[1]], ids, **options))
        return product(*primals), sum(terms[1:], terms[0])

    product.defjvp(with_tangent, symbolic_zeros=True)
    return product(a, values, ids, scales)


def _product_to_rows(y: jax.Array, a: Any, *weights: jax.Array, trans_b: bool, **options: Any) -> jax.Array:
    return _PRODUCT(y, *weights, **options | {"trans_b": not trans_b, "dtype": a.dtype})


def _product_to_weights(
    y: jax.Array, a: jax.Array, b: Any, ids: jax.Array, groups: int, trans_b: bool, **_: Any
) -> jax.Array:
    return _OUTER(*((y, a) if trans_b else (a, y)), ids, groups=groups, count=b.shape[0], dtype=b.dtype)


_PRODUCT = Bilinear(
    "grouped_product",
    _tiles.multiply_rows,
    lambda a, *_, trans_b, matrix, **__: (a.shape[0], matrix[not trans_b]),
    (_product_to_rows, _product_to_weights),
)

_OUTER = Bilinear(
    "grouped_outer_product",
    _tiles.sum_outer_products,
    lambda a, b, _, count, **__: (count, a.shape[1], b.shape[1]),
    (
        lambda y, a, b, ids, groups, **_: grouped_product(b, y, ids, groups, True, a.dtype),
        lambda y, a, b, ids, groups, **_: grouped_product(a, y, ids, groups, False, b.dtype),
    ),
)
