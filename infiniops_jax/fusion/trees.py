"""Takes the JAX arrays out of pytrees, and makes the same trees round other arrays."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax

from infiniops_jax.fusion import nnx

# Makes one node, from the arrays and the nodes that were made before it.
_NodeMaker: TypeAlias = Callable[[Sequence[Any], list[Any]], Any]


class TreeTemplate(list[_NodeMaker]):
    """A recipe for pytrees without their arrays, which may be tracers and so must not be kept."""

    def fill(self, arrays: Sequence[Any]) -> list[Any]:
        """A new node for each of `Flattener.nodes`."""
        nodes: list[Any] = []
        for maker in self:
            nodes.append(maker(arrays, nodes))
        return nodes


class Flattener:
    """A pytree flattener. Unlike `jax.tree.flatten`, it keeps a repeated node as one, and a dict's order.

    Args:
        stand_ins: By a node's `id`, what takes its place. Such a node is not looked into.
    """

    def __init__(self, stand_ins: Mapping[int, Any]) -> None:
        self.nodes: list[Any] = []
        self.arrays: list[jax.Array] = []
        self.other_leaves: list[Any] = []
        self.template = TreeTemplate()
        self._stand_ins = stand_ins
        self._indices: dict[int, int] = {}

    def add(self, node: Any) -> int:
        """Returns its index in `nodes`."""
        if id(node) in self._indices:
            return self._indices[id(node)]
        if id(node) in self._stand_ins:
            return self._append(node, partial(_constant, self._stand_ins[id(node)]))
        if nnx.is_module(node):  # It is made before its attributes, which may lead back to it.
            index = self._append(node, partial(_empty, type(node)))
            attributes = {name: self.add(value) for name, value in vars(node).items()}
            self._append(None, partial(_set_attributes, index, attributes))
            return index
        if type(node) is dict:
            return self._append(node, partial(_dict, {key: self.add(value) for key, value in node.items()}))
        children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
        if not children or children[0] is not node:
            return self._append(node, partial(_unflatten, structure, [*map(self.add, children)]))
        if isinstance(node, jax.Array):
            self.arrays.append(node)
            return self._append(node, partial(_array, len(self.arrays) - 1))
        self.other_leaves.append(node)
        return self._append(node, partial(_constant, node))

    def _append(self, node: Any, maker: _NodeMaker) -> int:
        self.nodes.append(node)
        self.template.append(maker)
        return self._indices.setdefault(id(node), len(self.nodes) - 1)


def _constant(value: Any, arrays: Sequence[Any], nodes: list[Any]) -> Any:
    return value


def _array(index: int, arrays: Sequence[Any], nodes: list[Any]) -> Any:
    return arrays[index]


def _dict(items: dict[Any, int], arrays: Sequence[Any], nodes: list[Any]) -> dict[Any, Any]:
    return {key: nodes[index] for key, index in items.items()}


def _unflatten(structure: Any, children: list[int], arrays: Sequence[Any], nodes: list[Any]) -> Any:
    return jax.tree.unflatten(structure, [nodes[index] for index in children])


def _empty(kind: type, arrays: Sequence[Any], nodes: list[Any]) -> Any:
    return object.__new__(kind)


def _set_attributes(module: int, attributes: dict[str, int], arrays: Sequence[Any], nodes: list[Any]) -> None:
    vars(nodes[module]).update(_dict(attributes, arrays, nodes))
