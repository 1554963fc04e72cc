"""What stands for a run in a jaxpr. Under `grad` and `vmap`, it falls apart into its equations."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching

from infiniops_jax._primitive.checkpointing import checkpoint_by_parts
from infiniops_jax._primitive.jax_internals import has_tangent, is_mapped, register_lowering
from infiniops_jax.fusion.eager import Program, run_compiled
from infiniops_jax.fusion.inlining import RUN_NAME
from infiniops_jax.fusion.lowering import lower
from infiniops_jax.fusion.runs import Run

RUN = Primitive(RUN_NAME)
RUN.multiple_results = True


def as_equation(run: Run) -> JaxprEqn:
    ending = run.ending("return")
    run.log("a run", ending)
    return run.as_equation(RUN, ends_at=ending)


def _jitted(jaxpr: Jaxpr) -> Program:
    return jax.jit(functools.partial(RUN.bind, ends_at="return", jaxpr=jaxpr))


def _run_eagerly(*arrays: jax.Array, jaxpr: Jaxpr, **_: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return run_compiled(_jitted, jaxpr, arrays)


# These two give a batch axis or a tangent only to the results that need one, and so not to every cache.
def _batch(arrays: Sequence[Any], dims: Sequence[int | None], jaxpr: Jaxpr, **_: Any) -> Any:
    def member(*arrays: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        example = next(array for array, dim in zip(arrays, dims, strict=True) if dim is not None)
        results = dict(enumerate(jax.core.eval_jaxpr(jaxpr, [], *arrays)))
        mapped = {index: result for index, result in results.items() if is_mapped(result, example)}
        return mapped, {index: result for index, result in results.items() if index not in mapped}

    mapped, shared = jax.vmap(member, tuple(dims), (0, None))(*arrays)
    results, indices = mapped | shared, range(len(jaxpr.outvars))
    return [results[index] for index in indices], [0 if index in mapped else None for index in indices]


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], jaxpr: Jaxpr, **_: Any) -> Any:
    given = {
        index: tangent
        for index, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }

    def of_moving(moving: dict[int, Any]) -> tuple[dict[int, Any], list[Any]]:
        results = jax.core.eval_jaxpr(jaxpr, [], *(dict(enumerate(arrays)) | moving).values())
        example = next(iter(moving.values()), None)
        return {i: each for i, each in enumerate(results) if moving and has_tangent(each, example)}, results

    _moved, found, results = jax.jvp(of_moving, [{i: arrays[i] for i in given}], [given], has_aux=True)
    return results, [
        found[index] if index in found else ad.Zero(jax.typeof(result).to_tangent_aval())
        for index, result in enumerate(results)
    ]


RUN.def_impl(_run_eagerly)
RUN.def_abstract_eval(lambda *_, jaxpr, **__: [var.aval for var in jaxpr.outvars])
batching.primitive_batchers[RUN] = _batch
ad.primitive_jvps[RUN] = _jvp
register_lowering(RUN, lower)
checkpoint_by_parts(RUN)
