"""`jvp`, and so `grad`: results come from the provider, and tangents from the definition."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from infiniops_jax._primitive.application import Application
from infiniops_jax._primitive.reverse import apply_for_transposing, no_derivative
from infiniops_jax._primitive.sharding import is_explicitly_sharded, vary, varying_axes, with_auto_axes


def apply_with_tangents(application: Application, tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    operator = application.operator
    moving = {
        name: tangent
        for name, tangent in zip(application.given, tangents, strict=True)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }
    if moving and application.implementation != "xla":
        if operator.no_derivative:
            raise no_derivative(operator.name, operator.no_derivative.format(operand=next(iter(moving))))
        if operator.reverse:
            return apply_for_transposing(application, moving)
    results = application.bind()
    moved = {
        index: result
        for index, (result, sources) in enumerate(zip(results, application.sources, strict=True))
        if jnp.issubdtype(result.dtype, jnp.floating) and not moving.keys().isdisjoint(sources)
    }
    found = _tangents(application, moving, moved) if moved else {}
    return results, [
        found[index] if index in found else ad.Zero(jax.typeof(result).to_tangent_aval())
        for index, result in enumerate(results)
    ]


def _tangents(
    application: Application, moving: dict[str, jax.Array], results: dict[int, jax.Array]
) -> dict[int, jax.Array]:
    function = application.operator.differentiated or application.operator.definition
    # Under `shard_map`, a definition's loops need their carries to vary as their bodies do.
    shared = frozenset.intersection(*map(varying_axes, results.values()))

    def differentiate(given: dict[str, jax.Array], moving: dict[str, jax.Array]) -> dict[int, jax.Array]:
        def of_moving(changes: dict[str, jax.Array]) -> dict[int, jax.Array]:
            varied = {name: vary(array, shared) for name, array in (given | changes).items()}
            values = function(**{**application.operands, **varied}, **application.options)
            return {index: vary(values[index], varying_axes(result)) for index, result in results.items()}

        return jax.jvp(of_moving, [{name: given[name] for name in moving}], [moving])[1]

    if is_explicitly_sharded(application):  # A definition gives no `out_sharding`.
        shardings = {index: jax.typeof(result).sharding for index, result in results.items()}
        return with_auto_axes(differentiate, shardings)(application.given, moving)
    return differentiate(application.given, moving)
