"""What stands for a run in a jaxpr. Under `grad` and `vmap`, it falls apart into its operators."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, new_jaxpr_eqn
from jax.interpreters import ad, batching

from infiniops_jax._primitive import operator_of
from infiniops_jax._primitive.jax_internals import register_lowering
from infiniops_jax.fusion.eager import Program, run_compiled
from infiniops_jax.fusion.jaxprs import evaluate, walk
from infiniops_jax.fusion.lowering import lower
from infiniops_jax.fusion.runs import Run

RUN = Primitive("infiniops_run")
RUN.multiple_results = True


def as_equation(run: Run) -> JaxprEqn:
    ending = run.ending("return")
    run.log("a run", ending)
    params, first = {"ends_at": ending, "jaxpr": run.jaxpr}, run.equations[0]
    return new_jaxpr_eqn(
        list(run.inputs.values()), run.outputs, RUN, params, set(), first.source_info, first.ctx
    )


def _jitted(jaxpr: Jaxpr) -> Program:
    return jax.jit(functools.partial(RUN.bind, ends_at="return", jaxpr=jaxpr))


def _run_eagerly(*arrays: jax.Array, jaxpr: Jaxpr, **_: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return run_compiled(_jitted, jaxpr, arrays)


# Each operator's own rule is called. `jax.vmap` or `jax.jvp` of the whole would give every result a
# batch axis or a tangent, caches included.
def _batch(arrays: Sequence[Any], dims: Sequence[int | None], jaxpr: Jaxpr, **_: Any) -> Any:
    def apply(equation: JaxprEqn, pairs: list[Any]) -> Any:
        arrays, dims = zip(*pairs, strict=True)
        if all(dim is None for dim in dims):
            return [(result, None) for result in evaluate(equation, *arrays)]
        if operator := operator_of(equation):
            return zip(*operator.batch(arrays, dims, **equation.params), strict=True)
        return [(result, 0) for result in jax.vmap(functools.partial(evaluate, equation), dims)(*arrays)]

    return _unzip(walk(jaxpr, list(zip(arrays, dims, strict=True)), apply))


def _jvp(arrays: Sequence[Any], tangents: Sequence[Any], jaxpr: Jaxpr, **_: Any) -> Any:
    def apply(equation: JaxprEqn, pairs: list[Any]) -> Any:
        arrays, tangents = zip(*pairs, strict=True)
        if all(isinstance(tangent, ad.Zero) for tangent in tangents):
            results = evaluate(equation, *arrays)
            return [(result, ad.Zero(jax.typeof(result).to_tangent_aval())) for result in results]
        if operator := operator_of(equation):
            return zip(*operator.jvp(arrays, tangents, **equation.params), strict=True)
        return zip(*jax.jvp(functools.partial(evaluate, equation), arrays, tangents), strict=True)

    return _unzip(walk(jaxpr, list(zip(arrays, tangents, strict=True)), apply))


def _unzip(pairs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return [first for first, _ in pairs], [second for _, second in pairs]


RUN.def_impl(_run_eagerly)
RUN.def_abstract_eval(lambda *_, jaxpr, **__: [var.aval for var in jaxpr.outvars])
batching.primitive_batchers[RUN] = _batch
ad.primitive_jvps[RUN] = _jvp
register_lowering(RUN, lower)
