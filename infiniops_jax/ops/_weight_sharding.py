"""Packing and unpacking on Explicit mesh axes, which forbid the reshapes that both are made of."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from infiniops_jax._primitive import with_auto_axes

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def keeps_sharding(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Shards each result as the first array is, axis by axis. Arrays go by position, and options by name."""

    @functools.wraps(function)
    def call(*arrays: Arguments.args, **options: Arguments.kwargs) -> Result:
        leaves = jax.tree.leaves(arrays)
        if not any(entry for leaf in leaves for entry in jax.typeof(leaf).sharding.spec):
            return function(*arrays, **options)
        mesh = next(mesh for leaf in leaves if not (mesh := jax.typeof(leaf).sharding.mesh).empty)
        spec = jax.typeof(leaves[0]).sharding.spec
        on_arrays: Callable[..., Result] = functools.partial(function, **options)
        plain = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arrays)
        shardings = jax.tree.map(
            lambda result: NamedSharding(mesh, _fitted(spec, result.shape, mesh)),
            jax.eval_shape(on_arrays, *plain),
        )
        with jax.sharding.use_abstract_mesh(mesh):
            return with_auto_axes(on_arrays, shardings)(*arrays)

    return call


def _fitted(spec: PartitionSpec, shape: tuple[int, ...], mesh: Any) -> PartitionSpec:
    """An axis that the devices do not divide stays whole, as that of a row's only scale must."""

    def shards(entry: Any) -> int:
        return math.prod(mesh.shape[axis] for axis in jax.tree.leaves(entry))

    pairs = zip(spec, shape, strict=False)
    return PartitionSpec(*(None if size % shards(entry) else entry for entry, size in pairs))
