"""Holds a caller's pytree of weights on the devices, and takes new values for it."""

from collections.abc import Sequence
from operator import methodcaller
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec, Sharding

from infiniops_jax import QuantizedWeight
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.packed_weights import fit_specs, is_packed, packed_leaves


class WeightTree(NamedTuple):
    """A pytree of weights without its arrays. Leaves that are no arrays, such as functions, stay in it."""

    structure: Any
    names: tuple[str, ...]  # Of all leaves.
    constants: dict[int, Any]  # By their place among the leaves.

    @classmethod
    def split(cls, weights: Any) -> tuple[Self, list[Any]]:
        named, structure = jax.tree.flatten_with_path(weights)
        names = tuple(f"weights{jax.tree_util.keystr(path)}" for path, _ in named)
        constants = {place: leaf for place, (_, leaf) in enumerate(named) if not _is_array(leaf)}
        return cls(structure, names, constants), [leaf for _, leaf in named if _is_array(leaf)]

    def join(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        leaves = (self.constants[i] if i in self.constants else next(rest) for i in range(len(self.names)))
        return jax.tree.unflatten(self.structure, leaves)

    def of_arrays(self, leaves: Sequence[Any]) -> list[Any]:
        """Of one value for each leaf, those for the arrays."""
        return [value for place, value in enumerate(leaves) if place not in self.constants]


class PlacedWeights:
    """The weights that steps read. An array that is already in its place is shared, and never donated.

    Steps take the arrays as a flat list, which is quicker to pass than a tree of Python classes.
    """

    def __init__(self, weights: Any, specs: Any, devices: Devices) -> None:
        """`specs` has a `PartitionSpec` for each leaf, or for each subtree."""
        self.tree, arrays = WeightTree.split(weights)
        self._names = self.tree.of_arrays(self.tree.names)
        specs = fit_specs(weights, jax.tree.broadcast(specs, weights, _is_spec), devices.size)
        self.specs = self.tree.of_arrays(jax.tree.leaves(specs))
        self._are_packed = self.tree.of_arrays(packed_leaves(weights))
        self._shardings = [devices.sharding(*spec) for spec in self.specs]
        for name, array in zip(self._names, arrays, strict=True):
            require_usable(name, array)
        self.arrays = list(map(_placed, arrays, self._shardings))
        self.types = list(map(_type_of, self.arrays))

    def converted(self, weights: Any) -> list[jax.Array]:
        """New values for `arrays`, from a pytree with the same structure and shapes."""
        tree, arrays = WeightTree.split(weights)
        self._require_same_tree(tree)
        for name, new, old, is_part in zip(self._names, arrays, self.arrays, self._are_packed, strict=True):
            require_usable(name, new)
            if new.shape != old.shape:
                raise ValueError(f"`{name}` must have the shape {list(old.shape)}, got {list(new.shape)}.")
            are_floats = all(jnp.issubdtype(each.dtype, jnp.floating) for each in (new, old))
            # Rounding a quantised weight's scales would change what its values mean.
            if (is_part or not are_floats) and jax.typeof(new).dtype != old.dtype:
                raise ValueError(f"`{name}` must have the dtype {old.dtype}, got {new.dtype}.")
        with jax.set_mesh(None):  # A trainer's mesh may have other devices than these arrays.
            return [
                _placed(new if new.dtype == old.dtype else new.astype(old.dtype), sharding)
                for new, old, sharding in zip(arrays, self.arrays, self._shardings, strict=True)
            ]

    def local_shapes(self) -> list[tuple[int, ...]]:
        """Of each weight on one device. A quantised one has the shape of the matrix that it stands for."""
        shards = [
            jax.ShapeDtypeStruct(each.sharding.shard_shape(each.shape), each.dtype) for each in self.arrays
        ]
        nodes = jax.tree.leaves(self.tree.join(shards), is_packed)
        return [node.shape for node in nodes if isinstance(node, jax.ShapeDtypeStruct | QuantizedWeight)]

    def require_alive(self) -> None:
        if any(deleted := list(map(methodcaller("is_deleted"), self.arrays))):
            raise RuntimeError(
                f"`{self._names[deleted.index(True)]}` has been deleted, most likely by a training step that "
                "donates it. Call `llm.update_weights` with the new weights first."
            )

    def _require_same_tree(self, tree: WeightTree) -> None:
        old, new = set(self.tree.names), set(tree.names)
        faults = [f"lack `{name}`" for name in self.tree.names if name not in new][:1]
        faults += [f"have `{name}`, which the model's do not" for name in tree.names if name not in old][:1]
        if faults:
            raise ValueError(f"The new weights {', and '.join(faults)}.")
        if tree.structure != self.tree.structure:
            raise ValueError(
                f"The new weights must have the structure {self.tree.structure!s:.300}, "
                f"got {tree.structure!s:.300}."
            )
        for place in sorted(tree.constants.keys() | self.tree.constants.keys()):
            expected, given = (each.constants.get(place, _AN_ARRAY) for each in (self.tree, tree))
            if given != expected:
                raise ValueError(f"`{tree.names[place]}` must be {expected!r:.100}, got {given!r:.100}.")


class _AnArray:
    """What stands for an array in a message."""

    def __repr__(self) -> str:
        return "an array"


_AN_ARRAY = _AnArray()


def device_of(weights: Any) -> Any:
    """The one device that has all of their JAX arrays, or `None`."""
    arrays = (leaf for leaf in jax.tree.leaves(weights) if not isinstance(leaf, jax.core.Tracer))
    devices = {
        device for leaf in arrays if isinstance(leaf, jax.Array) for device in leaf.sharding.device_set
    }
    return devices.pop() if len(devices) == 1 else None


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def _is_spec(node: Any) -> bool:
    return isinstance(node, PartitionSpec)


def require_usable(name: str, array: Any) -> None:
    if isinstance(array, jax.core.Tracer):
        raise ValueError(f"`{name}` must be an array, got a tracer. Pass the weights outside `jax.jit`.")
    if isinstance(array, jax.Array) and array.is_deleted():
        raise ValueError(f"`{name}` has been deleted or donated. Pass the weights that the step returned.")


def _placed(array: Any, sharding: Sharding) -> jax.Array:
    if not isinstance(array, jax.Array):
        return jax.device_put(np.array(array), sharding)  # A copy, since the caller may change its own.
    return array if array.sharding == sharding else jax.device_put(array, sharding)


def _type_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    place = getattr(array, "format", array.sharding)  # With its layout, which an array of keys lacks.
    return jax.ShapeDtypeStruct(
        array.shape, array.dtype, sharding=place, weak_type=jax.typeof(array).weak_type
    )
