"""How a call is sharded over a mesh, and what that makes the types of its results."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec

from infiniops_jax._primitive.application import Application
from infiniops_jax._primitive.axes import Names

# The mesh axes that shard each of an operator's named axes. One that stays whole is absent.
Split: TypeAlias = Mapping[str, tuple[str, ...]]
ShardRule: TypeAlias = Callable[[Application, Split], Sequence[jax.Array]]


class NamedAxes:
    """An application's `Axes`, with one entry for every axis of every operand and result."""

    def __init__(self, application: Application) -> None:
        declared = application.operator.axes(**application.operands, **application.options)
        given, outputs = application.given, application.outputs
        self.operands = {
            name: _line_up(declared.operands.get(name, ()), array.shape) for name, array in given.items()
        }
        by_output = zip(declared.outputs or [()] * len(outputs), outputs, strict=True)
        self.results = [_line_up(names, output.shape) for names, output in by_output]
        self.results += [self.operands[name] for name in application.written]

        # The most shards that each axis can have.
        self.counts: dict[str, int] = {}
        for operand, names in self.operands.items():
            for name, size in zip(names, given[operand].shape, strict=True):
                if name:
                    self.counts[name] = math.gcd(size, self.counts.get(name, declared.counts.get(name, 0)))

        # The axes that meet in computing one result. No mesh axis can shard two of them.
        self._meetings = [
            {name for source in sources for name in self.operands[source]} for sources in application.sources
        ]
        fixed = (*application.written, *application.operator.resident)
        order = [operand for operand in declared.operands if operand in given]
        self._fixed = [operand for operand in order if operand in fixed]
        self._movable = [operand for operand in order if operand not in fixed]

    def choose_split(self, specs: Mapping[str, PartitionSpec], mesh: AbstractMesh) -> Split:
        """Follows the operands' shardings as far as they agree, and moves no cache if it can."""
        split: dict[str, tuple[str, ...]] = {}
        for name in self._in_order():
            rivals = {other for meeting in self._meetings if name in meeting for other in meeting}
            taken = {axis for other, axes in split.items() if other in rivals for axis in axes}
            axes = tuple(axis for axis in self._wish(name, specs) if axis not in taken)
            while self.counts[name] % math.prod(mesh.shape[axis] for axis in axes):
                axes = axes[:-1]
            if axes:
                split[name] = axes
        return split

    def _in_order(self) -> list[str]:
        names = (name for operand in (*self._fixed, *self._movable) for name in self.operands[operand])
        return [name for name in dict.fromkeys(names) if name]

    def _wish(self, name: str, specs: Mapping[str, PartitionSpec]) -> tuple[str, ...]:
        """How the first fixed operand with this axis has it, or else the first that has it sharded."""
        for operand in (*self._fixed, *self._movable):
            if name in self.operands[operand]:
                entry = specs[operand][self.operands[operand].index(name)]
                if entry or operand in self._fixed:
                    return (entry,) if isinstance(entry, str) else tuple(entry or ())
        return ()


def _line_up(names: Names, shape: Sequence[int]) -> Names:
    padded = ((None,) * len(shape) + tuple(names))[len(names) :]
    return tuple(name if size > 1 else None for name, size in zip(padded, shape, strict=True))


def spec_of(names: Names, split: Split) -> PartitionSpec:
    return PartitionSpec(*(split.get(name) if name else None for name in names))


def mesh_of(application: Application) -> AbstractMesh:
    """The mesh in the operands' types, or else that of the context, which may be empty."""
    meshes = (_type_of(operand).sharding.mesh for operand in application.given.values())
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def explicit_specs(application: Application) -> dict[str, PartitionSpec]:
    return {name: _type_of(operand).sharding.spec for name, operand in application.given.items()}


def is_explicitly_sharded(application: Application) -> bool:
    return any(entry is not None for spec in explicit_specs(application).values() for entry in spec)


def with_auto_axes(function: Callable[..., Any], shardings: Any) -> Callable[..., Any]:
    """Leaves the sharding inside `function` to the compiler, and gives its results `shardings`."""
    mesh = jax.tree.leaves(shardings)[0].mesh
    if not mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)


def varying_axes(array: Any) -> frozenset[str]:
    """The `shard_map` axes along which devices may hold different values."""
    return _type_of(array).manual_axis_type.varying


def vary(array: jax.Array, axes: frozenset[str]) -> jax.Array:
    missing = axes - varying_axes(array)
    return jax.lax.pcast(array, tuple(missing), to="varying") if missing else array


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    varying = frozenset().union(*map(varying_axes, arrays))
    return [vary(array, varying) for array in arrays]


def _type_of(array: Any) -> Any:
    return array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)


def result_types(application: Application) -> list[jax.core.ShapedArray]:
    results, mesh = application.results, mesh_of(application)
    if mesh.empty:
        return [jax.core.ShapedArray(result.shape, result.dtype) for result in results]
    specs = [PartitionSpec()] * len(results)
    if is_explicitly_sharded(application):
        axes, given = NamedAxes(application), explicit_specs(application)
        split = axes.choose_split(given, mesh)
        specs = [spec_of(names, split) for names in axes.results[: len(application.outputs)]]
        specs += [given[name] for name in application.written]  # A Ref or a loop's carry needs that.
    varying = {name: varying_axes(operand) for name, operand in application.given.items()}
    return [
        jax.core.ShapedArray(
            result.shape,
            result.dtype,
            sharding=NamedSharding(mesh, spec),
            manual_axis_type=ManualAxisType(varying=frozenset().union(*(varying[name] for name in sources))),
        )
        for result, spec, sources in zip(results, specs, application.sources, strict=True)
    ]
