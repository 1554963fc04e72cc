"""`jax.checkpoint`: how its policies come to keep an operator's results.

A policy is asked about each primitive, and JAX's own policies know none of ours. So they are also asked
about one of JAX's that stands for the call.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import Recompute, Saveable, checkpoint_name
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters.partial_eval import partial_eval_jaxpr_custom_rules

from infiniops_jax._primitive.application import Application
from infiniops_jax._primitive.spec import OperatorSpec

Policy = Callable[..., Any]


class Dot(NamedTuple):
    """The `dot_general` that stands for a call: the shapes of its operands, and its dimension numbers."""

    a: Sequence[int]
    b: Sequence[int]
    contracted: tuple[int, int]
    batch: tuple[int, ...] = ()


class Passes(NamedTuple):
    """What becomes of an equation in each pass, in the form that JAX takes from a rule."""

    forward: JaxprEqn | None
    backward: JaxprEqn | None
    is_tangent: Sequence[bool]  # For each result.
    is_in_backward: Sequence[bool]  # For each result. JAX saves one that is not, if that pass needs it.
    saved: list[Var]


def checkpoint_as_dot(operator: OperatorSpec, dot: Callable[..., Dot]) -> None:
    """`dot` takes the operands' types and the options, by name."""

    def ask(policy: Policy, types: Sequence[Any], equation: JaxprEqn) -> Any:
        application = Application.of_equation(operator, types, **equation.params)
        a, b, (a_axis, b_axis), batch = dot(**application.operands, **application.options)
        return policy(
            jax.lax.dot_general_p,
            *(jax.core.ShapedArray(tuple(shape), types[0].dtype) for shape in (a, b)),
            dimension_numbers=(((a_axis,), (b_axis,)), (batch, batch)),
            precision=None,
            preferred_element_type=application.outputs[0].dtype,
            out_sharding=None,
        )

    partial_eval_jaxpr_custom_rules[operator.primitive] = functools.partial(_split, ask)


def checkpoint_as_named(operator: OperatorSpec, name: str) -> None:
    """As if all its results, even those that only the backward pass gets, went through `checkpoint_name`."""

    def ask(policy: Policy, _: Sequence[Any], equation: JaxprEqn) -> Any:
        (naming,) = jax.make_jaxpr(lambda x: checkpoint_name(x, name))(0.0).eqns  # It has no public name.
        return policy(naming.primitive, equation.outvars[0].aval, **naming.params)

    partial_eval_jaxpr_custom_rules[operator.primitive] = functools.partial(_split, ask)


def checkpoint_by_parts(primitive: Primitive) -> None:
    """For one that computes its parameter `jaxpr`. It stays whole if the policy keeps nothing of that."""

    def split(
        policy: Policy, is_tangent: Sequence[bool], is_in_backward: Sequence[bool], equation: JaxprEqn
    ) -> Passes:
        parts = functools.partial(jax.core.eval_jaxpr, equation.params["jaxpr"], [])
        passes = _split_as_jit(parts, policy, is_tangent, is_in_backward, equation)
        keeps_nothing = all(passes.is_in_backward) and all(var in equation.invars for var in passes.saved)
        if keeps_nothing and not any(is_tangent):
            return passes._replace(forward=equation, backward=equation)
        return passes

    partial_eval_jaxpr_custom_rules[primitive] = split


def _split(
    ask_about_stand_in: Callable[[Policy, Sequence[Any], JaxprEqn], Any],
    policy: Policy,
    is_tangent: Sequence[bool],
    is_in_backward: Sequence[bool],
    equation: JaxprEqn,
) -> Passes:
    results = len(equation.outvars)
    missing = [
        atom
        for atom, is_there in zip(equation.invars, is_in_backward, strict=True)
        if isinstance(atom, Var) and not is_there
    ]
    if any(is_tangent):
        return Passes(None, equation, [True] * results, [True] * results, missing)
    types = [atom.aval for atom in equation.invars]
    if _recomputes(verdict := policy(equation.primitive, *types, **equation.params)):
        verdict = ask_about_stand_in(policy, types, equation)
    if _recomputes(verdict):
        return Passes(equation, equation, [False] * results, [True] * results, missing)
    if verdict is True or verdict is Saveable:
        return Passes(equation, None, [False] * results, [False] * results, [])

    # Offloading takes several equations, and a rule gives one for each pass. JAX does it to named values.
    def named(*arrays: jax.Array) -> Any:
        return checkpoint_name(equation.primitive.bind(*arrays, **equation.params), "offloaded")

    def offload_named(*_: Any, name: str | None = None, **__: Any) -> Any:
        return verdict if name == "offloaded" else Recompute

    return _split_as_jit(named, offload_named, is_tangent, is_in_backward, equation)


def _recomputes(verdict: Any) -> bool:
    return verdict is False or verdict is Recompute


def _split_as_jit(
    function: Callable[..., Any],
    policy: Policy,
    is_tangent: Sequence[bool],
    is_in_backward: Sequence[bool],
    equation: JaxprEqn,
) -> Passes:
    """Splits a `jit` of the function in the equation's place."""
    with equation.ctx.manager:
        (call,) = jax.make_jaxpr(jax.jit(function))(*(atom.aval for atom in equation.invars)).eqns
    call = call.replace(invars=equation.invars, outvars=equation.outvars, source_info=equation.source_info)
    return Passes(*partial_eval_jaxpr_custom_rules[call.primitive](policy, is_tangent, is_in_backward, call))
