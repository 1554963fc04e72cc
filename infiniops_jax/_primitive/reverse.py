"""Reverse mode for an operator whose backward pass has kernels of its own.

Its tangents are a primitive that can only be transposed, so the forward kernel runs once.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from infiniops_jax._primitive.application import Application
from infiniops_jax._primitive.jax_internals import register_lowering
from infiniops_jax._primitive.sharding import vary, varying_axes

# From the cotangents and the residuals to the gradients. A cotangent that is zero comes as `None`.
_PullBack = Callable[[Sequence[Any], Sequence[jax.Array]], list[jax.Array]]


def no_derivative(operator: str, reason: str) -> ValueError:
    return ValueError(f'{operator}: {reason}. Pass `implementation="xla"`, which has every derivative.')


def apply_for_transposing(
    application: Application, moving: Mapping[str, jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The results and their tangents, from the tangents of the operands that move."""
    operator, rule = application.operator, application.operator.reverse
    assert rule
    if reason := rule.obstacle(application, tuple(moving)):
        raise no_derivative(operator.name, reason)
    forward = application.replace(**rule.keeping)
    results = forward.bind()
    # The transpose of this is the sum that a replicated operand's gradient needs under `shard_map`.
    varied = [vary(tangent, varying_axes(results[0])) for tangent in moving.values()]
    tangents = _TANGENTS.bind(
        *results,
        *forward.given.values(),
        *varied,
        pull_back=functools.partial(_pull_back, operator, forward.params, tuple(moving)),
        operator=operator.name,
        results=len(results),
        residuals=len(results) + len(forward.given),
    )
    count = len(application.results)
    return results[:count], tangents[:count]


def _pull_back(
    operator: Any,
    params: Mapping[str, Any],
    moving: Sequence[str],
    cotangents: Sequence[Any],
    residuals: Sequence[jax.Array],
) -> list[jax.Array]:
    results, operands = residuals[: len(cotangents)], residuals[len(cotangents) :]
    forward = Application.of_equation(operator, operands, **params)
    gradients = operator.reverse.backward(forward, results, cotangents)
    return [_sharded_as(gradients[name], forward[name]) for name in moving]


def _sharded_as(gradient: jax.Array, operand: jax.Array) -> jax.Array:
    sharding = jax.typeof(operand).sharding
    return (
        gradient if jax.typeof(gradient).sharding.spec == sharding.spec else jax.reshard(gradient, sharding)
    )


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, pull_back: _PullBack, residuals: int, **_: Any
) -> list[Any]:
    given = [None if isinstance(each, ad.Zero) else jnp.asarray(each) for each in cotangents]
    if all(each is None for each in given):
        return [None] * len(arrays)
    gradients = pull_back(given, [*map(jnp.asarray, arrays[:residuals])])
    pairs = zip(gradients, arrays[residuals:], strict=True)
    return [None] * residuals + [each if ad.is_undefined_primal(tangent) else None for each, tangent in pairs]


def _batch(
    arrays: Sequence[Any], dims: Sequence[int | None], pull_back: _PullBack, **params: Any
) -> tuple[list[jax.Array], Sequence[int | None]]:
    results, residuals = params["results"], params["residuals"]
    if None in dims[:results]:  # Only the tangents are mapped, as in `jacfwd`.
        _refuse(**params)

    def of_members(cotangents: Sequence[Any], saved: Sequence[jax.Array]) -> list[jax.Array]:
        axes = [*dims[:results]], [*dims[:residuals]]
        gradients = jax.vmap(pull_back, axes)(list(cotangents), list(saved))
        pairs = zip(gradients, dims[residuals:], strict=True)
        return [each.sum(0) if dim is None else jnp.moveaxis(each, 0, dim) for each, dim in pairs]

    return _TANGENTS.bind(*arrays, pull_back=of_members, **params), dims[:results]


def _refuse(*_: Any, operator: str, **__: Any) -> NoReturn:
    raise no_derivative(operator, "its kernels have reverse mode only, got a forward-mode derivative (`jvp`)")


# Its operands are the forward call's results, that call's operands, and then the tangents.
_TANGENTS = Primitive("infiniops_tangents")
_TANGENTS.multiple_results = True
_TANGENTS.def_impl(_refuse)
_TANGENTS.def_abstract_eval(lambda *types, results, **_: [each.to_tangent_aval() for each in types[:results]])
ad.primitive_jvps[_TANGENTS] = _refuse
ad.primitive_transposes[_TANGENTS] = _transpose
batching.primitive_batchers[_TANGENTS] = _batch
register_lowering(_TANGENTS, _refuse)
