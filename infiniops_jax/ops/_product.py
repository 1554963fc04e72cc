"""What the matrix products have in common, whatever the format of their weights."""

import jax

from infiniops_jax._primitive import Application, Split


def scale_and_add(y: jax.Array, c: jax.Array | None, alpha: float, beta: float, dtype: str) -> jax.Array:
    """`alpha * y + beta * c`, rounded to `dtype`."""
    y = y if alpha == 1 else alpha * y
    return (y + beta * c.astype(y.dtype) if c is not None and beta else y).astype(dtype)


def product_on_shard(shard: Application, split: Split) -> list[jax.Array]:
    """Where the summed axis "K" is sharded, the devices add up their sums in float32."""
    if "K" not in split:
        return shard.bind()
    y = jax.lax.psum(shard.bind(c=None, dtype="float32")[0], split["K"])
    return [scale_and_add(y, shard["c"], 1, shard["beta"], shard["dtype"])]


def summed_over(shard: Application, mesh_axes: tuple[str, ...]) -> list[jax.Array]:
    """The call on a shard, with the results of the devices along these axes added up in float32."""
    if not mesh_axes:
        return shard.bind()
    return [jax.lax.psum(shard.bind(dtype="float32")[0], mesh_axes).astype(shard["dtype"])]
