"""Tells when two jaxprs compile to the same program, though each trace makes new objects."""

import hashlib
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from infiniops_jax._primitive.jax_internals import CALLBACK_PRIMITIVES, FUNCTION_PARAMS
from infiniops_jax.fusion.jaxprs import Atom, opened


@dataclass(eq=False)
class Structure:
    """A cache key for all jaxprs that differ only in their callbacks and their transformation rules."""

    has_callbacks: bool


_by_jaxpr: weakref.WeakKeyDictionary[Any, Structure] = weakref.WeakKeyDictionary()
_by_key: weakref.WeakValueDictionary[Hashable, Structure] = weakref.WeakValueDictionary()


def structure_of(jaxpr: Jaxpr | ClosedJaxpr) -> Structure:
    if jaxpr not in _by_jaxpr:
        describer = _Describer()
        key = describer.jaxpr(jaxpr)
        _by_jaxpr[jaxpr] = _by_key.setdefault(key, Structure(describer.has_callbacks))
    return _by_jaxpr[jaxpr]


class _Describer:
    """A builder of the hashable description of one jaxpr."""

    def __init__(self) -> None:
        self.has_callbacks = False
        self._numbers: dict[Var, int] = {}

    def jaxpr(self, closed: Any) -> Hashable:
        jaxpr = opened(closed)
        return (
            tuple(map(_array, getattr(closed, "consts", ()))),
            self._atoms(*jaxpr.constvars, *jaxpr.invars),
            tuple(map(self._equation, jaxpr.eqns)),
            self._atoms(*jaxpr.outvars),
        )

    def _equation(self, equation: JaxprEqn) -> Hashable:
        self.has_callbacks |= equation.primitive.name in CALLBACK_PRIMITIVES
        ignored = FUNCTION_PARAMS.get(equation.primitive.name, ())
        params = tuple(
            (name, self._value(each)) for name, each in equation.params.items() if name not in ignored
        )
        return equation.primitive, params, self._atoms(*equation.invars, *equation.outvars), equation.ctx

    def _atoms(self, *atoms: Atom) -> Hashable:
        numbers = self._numbers
        return tuple(
            (
                atom.aval,
                _array(atom.val) if isinstance(atom, Literal) else numbers.setdefault(atom, len(numbers)),
            )
            for atom in atoms
        )

    def _value(self, value: Any) -> Hashable:
        if isinstance(value, Jaxpr | ClosedJaxpr):
            structure = structure_of(value)
            self.has_callbacks |= structure.has_callbacks
            return structure
        if isinstance(value, tuple | list):
            return type(value), *map(self._value, value)
        if isinstance(value, float | np.ndarray | jax.Array):  # 0.0 equals -0.0, and NaN nothing.
            return _array(value)
        return (type(value), value) if isinstance(value, Hashable) else _Identity(value)


def _array(value: Any) -> Hashable:
    if not isinstance(value, int | float | complex | np.ndarray | np.generic):
        return _Identity(value)  # A JAX array never changes, and may be large and far away.
    array = np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


class _Identity:
    """A wrapper that compares and hashes its value by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value
