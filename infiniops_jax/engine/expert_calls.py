"""Finds the experts in a model's trace. A step reads and multiplies only those that its tokens choose."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import Jaxpr, jaxprs_in_params

from infiniops_jax._primitive import Application, application_of, operator_of
from infiniops_jax.ops._packing import CHUNK_COLUMNS


class ExpertCall(NamedTuple):
    """A call of `fused_experts` on one device."""

    nbytes: int  # Of all its experts.
    weights: int  # How many those have.
    share: float  # Of the experts, the part that one token uses.
    token_bytes: int  # The workspace for each token.


def expert_calls(jaxpr: Jaxpr, tokens: int) -> Iterator[ExpertCall]:
    """For a trace with so many tokens. A call in a `scan` comes once for each turn."""
    for equation in jaxpr.eqns:
        if (operator := operator_of(equation)) and operator.name == "fused_experts":
            yield _described(application_of(equation), tokens)
        turns = equation.params["length"] if equation.primitive.name == "scan" else 1
        for inner in jaxprs_in_params(equation.params):
            yield from [*expert_calls(inner, tokens)] * turns


def _described(call: Application, tokens: int) -> ExpertCall:
    x, w2, is_quantized = call["hidden_states"], call["w2"], call["w2_scales"] is not None
    *layers, experts = w2.shape[: -3 if is_quantized else -2]
    hidden, width = x.shape[1], w2.shape[-2] * CHUNK_COLUMNS if is_quantized else w2.shape[-1]
    arrays = [each for name, each in call.given.items() if name.startswith(("w1", "w2"))]
    slots = math.ceil(call["topk_ids"].size / tokens)
    return ExpertCall(
        nbytes=sum(each.size * each.dtype.itemsize for each in arrays) // math.prod(layers),
        weights=3 * experts * hidden * width,
        share=min(slots / experts, 1),
        token_bytes=slots * (2 * hidden + width) * x.dtype.itemsize,
    )
