"""Auto mesh axes: only the compiler knows the shardings, so it calls back for each shard's code."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from infiniops_jax._primitive.application import Application
from infiniops_jax._primitive.jax_internals import (
    ArrayMapping,
    CompoundFactor,
    Lowering,
    SdyShardingRule,
    custom_partitioning,
    register_lowering,
    set_xla_metadata,
)
from infiniops_jax._primitive.sharding import NamedAxes, ShardRule, spec_of


def lower(application: Application, rule: ShardRule, provider: str, lowering: Lowering) -> Sequence[Any]:
    devices = lowering.devices
    axes, x64 = NamedAxes(application), jax.enable_x64.value

    def partition(_: Mesh, operands: Sequence[Any], __: Any) -> Any:
        mesh, specs = _find_mesh(devices, operands)
        split = axes.choose_split(dict(zip(axes.operands, specs, strict=True)), mesh.abstract_mesh)
        operand_shardings, result_shardings = (
            [NamedSharding(mesh, spec_of(names, split)) for names in arrays]
            for arrays in (axes.operands.values(), axes.results)
        )
        shapes = tuple(
            jax.ShapeDtypeStruct(sharding.shard_shape(result.shape), result.dtype)
            for sharding, result in zip(result_shardings, application.results, strict=True)
        )

        def run(*shards: jax.Array) -> list[jax.Array]:
            return list(rule(application.with_arrays(shards), split))

        def on_shard(*shards: jax.Array) -> list[jax.Array]:
            return _detached.bind(*shards, run=run, results=shapes, x64=x64)

        return mesh, on_shard, result_shardings, tuple(operand_shardings)

    @custom_partitioning
    def placeholder(*_: jax.Array) -> list[jax.Array]:
        return [jnp.zeros(result.shape, result.dtype) for result in application.results]

    placeholder.def_partition(
        partition, decode_shardings=False, sharding_rule=_sharding_rule(application, axes)
    )

    def annotated(*arrays: jax.Array) -> list[jax.Array]:
        # The compilation cache's key is the program's text, which would not otherwise say what runs.
        with set_xla_metadata(infiniops=f"{provider} {application.operator.name} {application.params}"):
            return placeholder(*arrays)

    return lowering.lower_with_devices(annotated)


def _lower_detached(lowering: Lowering, run: Callable[..., Any], x64: bool, **_: Any) -> Sequence[Any]:
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.enable_x64(x64):
        return lowering.lower_with_types(run, _plain_types(lowering.operand_types))


def _plain_types(arrays: Sequence[Any]) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(array.shape, array.dtype) for array in arrays]


# Traces a shard's code apart from the context that the compiler calls back in. That context may lack
# x64, or have Explicit axes, whose sharding constraints cannot run once the program is partitioned.
_detached = Primitive("detached_shard")
_detached.multiple_results = True
_detached.def_abstract_eval(lambda *_, results, **__: _plain_types(results))
register_lowering(_detached, _lower_detached)


def _sharding_rule(application: Application, axes: NamedAxes) -> SdyShardingRule:
    """Tells the compiler which axes go together, so that shardings spread through the call."""
    fresh = (f"whole{index}" for index in itertools.count())
    sizes: dict[str, int] = {}

    def factor(name: str | None, size: int) -> str | CompoundFactor:
        if name is None or axes.counts[name] == 1:
            return next(fresh)
        if size == axes.counts[name]:
            return name
        rest = next(fresh)  # Such as the query heads that share one KV head.
        sizes.update({name: axes.counts[name], rest: size // axes.counts[name]})
        return CompoundFactor(name, rest)

    def mappings(names: Any, arrays: Any) -> tuple[ArrayMapping, ...]:
        return tuple(ArrayMapping(*map(factor, each, x.shape)) for each, x in zip(names, arrays, strict=True))

    operands = mappings(axes.operands.values(), application.given.values())
    results = mappings(axes.results, application.results)
    plain = {entry for mapping in (*operands, *results) for entry in mapping}
    known: dict[str, Any] = {name: size for name, size in sizes.items() if name not in plain}
    return SdyShardingRule(operands, results, **known)


def _find_mesh(devices: Sequence[Any], operands: Sequence[Any]) -> tuple[Mesh, list[PartitionSpec]]:
    """A mesh and a spec for each operand that stand for the compiler's shardings, which have no names."""
    count = len(devices)
    starts = []  # For each operand, by axis and device: where that device's shard starts.
    for operand in operands:
        slices = operand.sharding.devices_indices_map((count,) * operand.ndim)
        starts.append(np.array([[part.start or 0 for part in slices[device]] for device in devices], int).T)

    def is_boundary(stride: int) -> bool:
        """Whether devices `stride` apart differ alike everywhere, as they do along a mesh axis."""
        grid = np.concatenate(starts).reshape(-1, count // stride, stride)
        return np.array_equal(grid, grid[:, :, :1] + grid[:, :1, :])

    strides = [1]
    while strides[-1] < count:
        wider = range(2 * strides[-1], count + 1, strides[-1])
        strides.append(next(s for s in wider if s == count or (count % s == 0 and is_boundary(s))))
    stride_of = {f"axis{stride}": stride for stride in reversed(strides[:-1])}
    sizes = [outer // inner for outer, inner in itertools.pairwise(reversed(strides))]

    def mesh_axes_of(start: np.ndarray) -> tuple[str, ...] | None:
        steps = {axis: start[stride] for axis, stride in stride_of.items() if start[stride]}
        return tuple(sorted(steps, key=steps.__getitem__, reverse=True)) or None

    mesh = Mesh(np.array(devices).reshape(sizes), tuple(stride_of))
    return mesh, [PartitionSpec(*map(mesh_axes_of, start)) for start in starts]
