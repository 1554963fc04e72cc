"""Gives `argmax` the work of `jax.nn.log_softmax(logits).max(-1)`, so that the logits are read once."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from infiniops_jax._primitive import operator_of
from infiniops_jax._primitive.jax_internals import jit_body, jit_name
from infiniops_jax.fusion.jaxprs import has_static_shapes, variables


def fold_logprobs(equations: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """It leaves the `log_softmax` in the list, for whatever else reads that."""
    folded: list[Any] = list(equations)
    makers: dict[Any, JaxprEqn] = {var: equation for equation in equations for var in equation.outvars}
    searches = {
        logits: index
        for index, equation in enumerate(equations)
        if (operator := operator_of(equation)) and operator.name == "argmax" and len(equation.outvars) == 1
        if has_static_shapes(equation)
        for logits in variables(equation.invars)
    }
    for index, equation in enumerate(equations):
        if equation.primitive.name != "reduce_max" or not variables(equation.invars):
            continue
        softmax = makers.get(equation.invars[0])
        if softmax and _are_logprobs(softmax, equation) and softmax.invars[0] in searches:
            place = searches.pop(softmax.invars[0])
            search = equations[place]
            folded[max(index, place)] = None
            folded[min(index, place)] = search.replace(
                outvars=[*search.outvars, *equation.outvars], params={**search.params, "with_logprobs": True}
            )
    return [equation for equation in folded if equation]


def _are_logprobs(softmax: JaxprEqn, largest: JaxprEqn) -> bool:
    if jit_name(softmax) != "log_softmax" or len(variables(softmax.invars)) != 1:
        return False
    logits: Any = softmax.invars[0].aval
    if logits.dtype != jnp.float32 or tuple(largest.params["axes"]) != (logits.ndim - 1,):
        return False
    # Anyone's function may have that name, and JAX's own may be along another axis.
    (expected,) = jax.make_jaxpr(jax.nn.log_softmax)(logits).eqns
    return str(jit_body(softmax)) == str(jit_body(expected))
