"""Splits a run again where the provider, which is known only now, has no entry for a call."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive

from infiniops_jax import providers
from infiniops_jax._primitive import application_of, is_partitioned, operator_of, vary_alike
from infiniops_jax._primitive.jax_internals import Lowering, register_lowering
from infiniops_jax.fusion.custom_call import call_run
from infiniops_jax.fusion.elementwise import is_elementwise, with_programs
from infiniops_jax.fusion.inlining import inlined
from infiniops_jax.fusion.jaxprs import has_static_shapes, without_dead
from infiniops_jax.fusion.runs import Run, find_runs, short_name

_logger = logging.getLogger("infiniops_jax")

# One part of a run. Its results keep their own types: under `shard_map`, those of a bare custom call
# would all vary alike, and no longer suit the equations after it.
_CUSTOM_CALL = Primitive("infiniops_custom_call")
_CUSTOM_CALL.multiple_results = True


def lower(lowering: Lowering, jaxpr: Jaxpr, ends_at: str) -> Sequence[Any]:
    platform = lowering.platform

    def joins(equation: JaxprEqn) -> bool:
        if not operator_of(equation) or not has_static_shapes(equation):
            return False
        application = application_of(equation)
        if is_partitioned(application, lowering):
            obstacle: str | None = "it runs on several devices, outside `shard_map`"
        else:
            obstacle = providers.choose(application.call, platform).stands_alone(application.call)
        if obstacle:
            _logger.debug("fuse: `%s` has a call of its own: %s", short_name(equation), obstacle)
        return obstacle is None

    def as_custom_call(run: Run) -> JaxprEqn:
        run.log("a custom call", run.ending(ends_at))
        return run.as_equation(_CUSTOM_CALL, platform=platform)

    equations, outputs = inlined(jaxpr, keeps_derivatives=False, opens=joins)
    items, outputs = find_runs(without_dead(equations, outputs), outputs, joins, is_elementwise)
    parts = [as_custom_call(item) if isinstance(item, Run) else item for item in items]
    return lowering.lower(
        functools.partial(jax.core.eval_jaxpr, jaxpr.replace(eqns=parts, outvars=outputs), [])
    )


def _lower_custom_call(lowering: Lowering, jaxpr: Jaxpr, platform: str) -> Sequence[Any]:
    provider, steps = providers.NATIVE_TO[platform], with_programs(jaxpr)
    return lowering.lower(lambda *arrays: call_run(provider, steps, vary_alike(arrays)))


_CUSTOM_CALL.def_abstract_eval(lambda *_, jaxpr, **__: [var.aval for var in jaxpr.outvars])
register_lowering(_CUSTOM_CALL, _lower_custom_call)
