"""`jax.Ref` operands. The primitives see only arrays, between a Ref's `get` and its `swap`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from infiniops_jax._primitive.application import Application
from infiniops_jax._primitive.jax_internals import TransformedRef, TypedRefView
from infiniops_jax._primitive.spec import OperatorSpec

# `TransformedRef` is a view, such as `ref.at[:, :4]`.
Operand: TypeAlias = ArrayLike | jax.Ref | TransformedRef

# Stands for `None` in a return type, so that callers who pass arrays need not rule it out.
NoneForRefs: TypeAlias = Any

with jax.core.eval_context():
    _NOT_TRACING = get_opaque_trace_state()


def is_tracing() -> bool:
    return get_opaque_trace_state() != _NOT_TRACING


def is_ref(value: object) -> bool:
    return isinstance(value, jax.Ref | TransformedRef)


def with_shape(ref: Any) -> Any:
    """The same Ref or view, with a `shape` and a `dtype` under any transformation."""
    return TypedRefView.of(ref) if isinstance(ref, TransformedRef) else ref


def read(operand: Any) -> Any:
    """A Ref's value, or the operand itself. Outside `jit`, that copies the Ref."""
    return operand[...] if is_ref(operand) else operand


def as_result(results: Sequence[jax.Array]) -> Any:
    """What a public function returns: nothing, one array, or a tuple."""
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def apply(application: Application) -> list[jax.Array]:
    given = application.given
    if not any(map(is_ref, given.values())):
        return application.bind()
    _check_written(application)
    if is_tracing():
        return _read_and_write(application)
    # One program reads, runs and writes, so nothing is copied. `jit` takes each Ref only once.
    distinct = {id(operand): operand for operand in given.values()}
    places = tuple(list(distinct).index(id(operand)) for operand in given.values())
    with jax.disable_jit(False):
        return _jitted(application.operator, places, tuple(application.params.items()))(*distinct.values())


def _check_written(application: Application) -> None:
    refs = [name for name in application.written if is_ref(application.operands[name])]
    arrays = [name for name in application.written if name not in refs]
    if refs and arrays:
        raise TypeError(
            f"{application.operator.name}: the operands that it writes must be all Refs or all arrays, "
            f"got a Ref for `{refs[0]}` and an array for `{arrays[0]}`."
        )
    if len({id(application.operands[name]) for name in refs}) < len(refs):
        raise ValueError(
            f"{application.operator.name}: `{refs[0]}` and `{refs[1]}` are both written, "
            "so they must be different Refs, got the same one."
        )


def _read_and_write(application: Application) -> list[jax.Array]:
    results = application.with_arrays(map(read, application.given.values())).bind()
    targets = [application.operands[name] for name in application.written]
    if not any(map(is_ref, targets)):
        return results
    outputs = len(results) - len(targets)
    for target, result in zip(targets, results[outputs:], strict=True):
        target[...] = result
    return results[:outputs]


@functools.lru_cache(maxsize=1024)
def _jitted(
    operator: OperatorSpec, places: tuple[int, ...], params: tuple[tuple[str, Any], ...]
) -> Callable[..., list[jax.Array]]:
    def in_place(*distinct: Any) -> list[jax.Array]:
        operands = (distinct[place] for place in places)
        return _read_and_write(Application.of_equation(operator, operands, **dict(params)))

    return jax.jit(in_place)
