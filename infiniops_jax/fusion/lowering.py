"""Splits a run again where the provider, which is known only now, has no entry for a call."""

import logging
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from infiniops_jax import providers
from infiniops_jax._primitive import application_of, is_partitioned, vary_alike
from infiniops_jax._primitive.jax_internals import Lowering
from infiniops_jax.fusion.custom_call import call_run
from infiniops_jax.fusion.jaxprs import evaluate
from infiniops_jax.fusion.runs import Run, find_runs, short_name

_logger = logging.getLogger("infiniops_jax")


def lower(lowering: Lowering, jaxpr: Jaxpr, ends_at: str) -> Sequence[Any]:
    platform = lowering.platform

    def joins(equation: JaxprEqn) -> bool:
        application = application_of(equation)
        if is_partitioned(application, lowering):
            obstacle: str | None = "it runs on several devices, outside `shard_map`"
        else:
            obstacle = providers.choose(application.call, platform).stands_alone(application.call)
        if obstacle:
            _logger.debug("fuse: `%s` has a call of its own: %s", short_name(equation), obstacle)
        return obstacle is None

    items, outputs = find_runs(jaxpr.eqns, jaxpr.outvars, joins)

    def in_parts(*arrays: jax.Array) -> list[jax.Array]:
        known: dict[Any, jax.Array] = dict(zip(jaxpr.invars, arrays, strict=True))
        for item in items:
            if isinstance(item, Run):
                item.log("a custom call", item.ending(ends_at))
                inputs = vary_alike([known[var] for var in item.inputs.values()])
                results = call_run(providers.NATIVE_TO[platform], item.jaxpr, inputs)
                known.update(zip(item.outputs, results, strict=True))
            else:
                results = evaluate(item, *(known[var] for var in item.invars))
                known.update(zip(item.outvars, results, strict=True))
        return [known[var] for var in outputs]

    return lowering.lower(in_parts)
