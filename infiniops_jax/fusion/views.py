"""The operations that move no data inside a run, and the strides that they make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from jax import lax
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn, Var

from infiniops_jax._primitive.jax_internals import IDENTITY_PRIMITIVES
from infiniops_jax.fusion.jaxprs import has_static_shapes

MAX_RANK = 8  # `kMaxOperandRank`.
_VIEW_PRIMITIVES = {
    "reshape",
    "squeeze",
    "broadcast_in_dim",
    "slice",
    "split",
    "unstack",
    *IDENTITY_PRIMITIVES,
}


@dataclass(frozen=True)
class View:
    """A strided view of a dense array. The strides and the offset count elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def dense(cls, shape: Sequence[int], offset: int = 0) -> Self:
        return cls(tuple(shape), tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), offset)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        return self == View.dense(self.shape, self.offset)

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """`None` if no strides give that shape."""
        if self.size == 0:
            return View.dense(shape)
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        strides, stride, left = [], 1, 1  # `left` is what remains of a stretch of evenly spaced elements.
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, stride = axes.pop()
                while axes and axes[-1][1] == left * stride:
                    left *= axes.pop()[0]
            if left % size:
                return None
            strides.append(stride)
            stride, left = stride * size, left // size
        return View(tuple(shape), tuple(reversed(strides)), self.offset)

    def sliced(self, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> "View | None":
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = tuple(step * stride for step, stride in zip(steps, self.strides, strict=True))
        # That gives the axes of size 1 the strides that they would have if it were dense.
        return View(tuple(shape), strides, offset).reshaped(shape)


def is_identity(equation: JaxprEqn) -> bool:
    """Whether its result is its operand, and only a transformation or a type can tell them apart."""
    return equation.primitive.name in IDENTITY_PRIMITIVES


def is_view(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name not in _VIEW_PRIMITIVES:
        return False
    types: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
    if not all(isinstance(each, ShapedArray) for each in types):
        return False
    if len(equation.invars) > 1 or len(types) == 1 or any(each.ndim > MAX_RANK for each in types):
        return False
    if not has_static_shapes(equation) or any(map(is_symbolic_dim, equation.params.get("start_indices", ()))):
        return False
    if name == "broadcast_in_dim":
        axes = list(equation.params["broadcast_dimensions"])
        return axes == sorted(axes) and types[0].size == types[1].size
    return equation.params.get("dimensions") is None if name == "reshape" else True


def as_slices(equation: JaxprEqn) -> list[JaxprEqn]:
    """The views that make each result of a `split` or an `unstack` alone."""
    source: Any = equation.invars[0].aval
    axis, start, views = equation.params["axis"], 0, []
    sizes = equation.params.get("sizes", [1] * len(equation.outvars))
    for result, size in zip(equation.outvars, map(int, sizes), strict=True):
        starts, limits, shape = [0] * source.ndim, list(source.shape), list(source.shape)
        starts[axis], limits[axis], shape[axis] = start, start + size, size
        part = result if equation.primitive.name == "split" else Var(source.update(shape=tuple(shape)))
        params = {"start_indices": tuple(starts), "limit_indices": tuple(limits), "strides": None}
        views.append(equation.replace(primitive=lax.slice_p, params=params, outvars=[part]))
        if part is not result:
            params = {"dimensions": (axis,)}
            views.append(
                equation.replace(primitive=lax.squeeze_p, params=params, invars=[part], outvars=[result])
            )
        start += size
    return views


def apply_view(equation: JaxprEqn, view: View) -> list[View | None]:
    """Each of its results, or `None` for one that needs its operand dense."""
    name, params = equation.primitive.name, equation.params
    types: list[Any] = [var.aval for var in equation.outvars]
    shapes, ones = [each.shape for each in types], [1] * len(view.shape)
    if name == "slice":
        return [view.sliced(params["start_indices"], params["strides"] or ones, shapes[0])]
    if name not in ("split", "unstack"):
        return [view.reshaped(shapes[0])]
    axis, starts, parts = params["axis"], [0] * len(ones), []
    for shape, size in zip(shapes, params.get("sizes", [1] * len(shapes)), strict=True):
        part = view.sliced(starts, ones, (*view.shape[:axis], int(size), *view.shape[axis + 1 :]))
        parts.append(part and part.reshaped(shape))
        starts[axis] += int(size)
    return parts
