"""Runs a jaxpr outside any transformation, and compiles each structure once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from infiniops_jax._primitive.jax_internals import CALLBACK_PARAM, CALLBACK_PRIMITIVES
from infiniops_jax.fusion.structure import Structure, structure_of

Program: TypeAlias = Callable[..., list[Any]]
Callback: TypeAlias = Callable[..., Any]

_MOST_PROGRAMS = 256


def run_compiled(make_program: Callable[[Jaxpr], Program], jaxpr: Jaxpr, arrays: Sequence[Any]) -> list[Any]:
    structure = structure_of(jaxpr)
    programs = _programs(make_program, structure)
    if not structure.has_callbacks:
        if not programs:
            programs.append(make_program(jaxpr))
        return programs[0](*arrays)
    # Such a program serves one call at a time, so another thread makes one more.
    try:
        program = programs.pop()
    except IndexError:
        program = _WithCallbacks(make_program, jaxpr)
    results = program(jaxpr, arrays)
    programs.append(program)
    return results


@functools.lru_cache(maxsize=_MOST_PROGRAMS)
def _programs(make_program: Callable[[Jaxpr], Program], structure: Structure) -> list[Program]:
    return []


class _WithCallbacks:
    """A compiled program that calls the newest trace's callbacks, whose closures may have changed."""

    def __init__(self, make_program: Callable[[Jaxpr], Program], jaxpr: Jaxpr) -> None:
        callbacks: list[Callback] = []

        def indirect(callback: Callback) -> Callback:
            index = len(callbacks)
            callbacks.append(callback)
            return lambda *arrays: callbacks[index](*arrays)

        jaxpr = _map_callbacks(indirect, jaxpr)
        # One more result, so that there is one to wait for if the program writes only Refs.
        done = Literal(np.int32(0), jax.core.ShapedArray((), np.int32))
        self._program = make_program(jaxpr.replace(outvars=[*jaxpr.outvars, done]))
        self._callbacks = callbacks

    def __call__(self, jaxpr: Jaxpr, arrays: Sequence[Any]) -> list[Any]:
        self._callbacks.clear()
        _map_callbacks(self._callbacks.append, jaxpr)
        results = jax.block_until_ready(self._program(*arrays))
        jax.effects_barrier()
        return results[:-1]


def _map_callbacks(function: Callable[[Callback], Any], value: Any) -> Any:
    """For a jaxpr, or any parameter of an equation."""

    def mapped(equation: JaxprEqn) -> JaxprEqn:
        params = {name: _map_callbacks(function, each) for name, each in equation.params.items()}
        if equation.primitive.name in CALLBACK_PRIMITIVES:
            params[CALLBACK_PARAM] = function(params[CALLBACK_PARAM])
        return equation.replace(params=params)

    if isinstance(value, tuple) and any(map(_has_callbacks, value)):
        return getattr(value, "_make", tuple)(_map_callbacks(function, each) for each in value)
    if not _has_callbacks(value):
        return value
    if isinstance(value, Jaxpr):
        return value.replace(eqns=list(map(mapped, value.eqns)))
    return value.map_jaxpr(functools.partial(_map_callbacks, function))


def _has_callbacks(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr) and structure_of(value).has_callbacks
