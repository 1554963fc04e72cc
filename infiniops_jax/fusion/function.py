"""The public function."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Jaxpr

from infiniops_jax._primitive import is_tracing
from infiniops_jax._primitive.jax_internals import donates
from infiniops_jax.fusion import nnx
from infiniops_jax.fusion.eager import Program, run_compiled
from infiniops_jax.fusion.mutation import Watch
from infiniops_jax.fusion.objects import Change
from infiniops_jax.fusion.rewrite import with_runs
from infiniops_jax.fusion.trees import Flattener, TreeTemplate

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def fuse(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Join each run of operators in `function` into one custom call.

    On Hopper, a run's kernels then overlap, and some neighbours share one. Reshapes and static slices
    between operators cost nothing, and elementwise arithmetic between them stays in the run. Any
    other JAX operation that needs a value of a run ends it.
    Results agree with the plain function's within the operators' tolerances.

    Args:
        function: One that `jax.jit` could trace. Arguments that are not JAX arrays reach it as they
            are. Operators in the `jit`, `scan`, `while_loop`, `cond`, `shard_map`, `checkpoint` and
            `custom_jvp` that it calls count. What it changes in its arguments, such as Flax NNX state,
            is changed for the caller too.

    Returns:
        The same function. Under `grad`, `vmap` or `jax.disable_jit()`, its operators run one by one.
    """
    if not callable(function):
        raise TypeError(f"fuse: `function` must be callable, got {type(function).__name__}.")

    @functools.wraps(function)
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if jax.config.values["jax_disable_jit"]:
            return function(*args, **kwargs)
        jaxpr, arrays, finish = _trace(function, args, kwargs)
        if is_tracing():
            return finish(jax.core.eval_jaxpr(with_runs(jaxpr), [], *arrays))
        return finish(run_compiled(_make_program, jaxpr, arrays))

    return fused


def _trace(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Jaxpr, list[Any], Callable[[list[Any]], Any]]:
    """The call's jaxpr, its inputs, and what turns its outputs into the call's changes and result."""
    inputs = Flattener({})
    arguments = inputs.add((args, kwargs))
    count = len(inputs.arrays)  # The arrays that the function itself holds stay as they are.
    callee = inputs.add(_unbound(function))
    template, changes = TreeTemplate(), list[Change]()

    def flat(*tracers: jax.Array) -> list[jax.Array]:
        copies = inputs.template.fill([*tracers, *inputs.arrays[count:]])
        (args, kwargs), (call, bound_args, bound_kwargs) = copies[arguments], copies[callee]
        watch = Watch([inputs.nodes[arguments], inputs.nodes[callee]], inputs.nodes, copies)
        with watch:
            result = call(*bound_args, *args, **bound_kwargs | kwargs)
        found = watch.changes()
        outputs = Flattener(watch.stand_ins)
        outputs.add([result, *(values for _, values in found)])
        watch.check_leaves(outputs.other_leaves)
        template.extend(outputs.template)
        changes.extend(change for change, _ in found)
        return outputs.arrays

    def finish(arrays: list[Any]) -> Any:
        result, *assigned = template.fill(arrays)[-1]
        for change, values in zip(changes, assigned, strict=True):
            change.apply(values)
        return result

    traced = jax.make_jaxpr(flat)(*inputs.arrays[:count])
    # With its constants as inputs, one compiled program serves all their values, and keeps none alive.
    jaxpr = traced.jaxpr.replace(constvars=[], invars=[*traced.jaxpr.constvars, *traced.jaxpr.invars])
    return jaxpr, [*traced.consts, *inputs.arrays[:count]], finish


def _unbound(function: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A function and its first arguments. They show the NNX objects that it is bound to, to be copied."""
    is_partial = type(function) is functools.partial
    inner, args, kwargs = (
        (function.func, function.args, function.keywords) if is_partial else (function, (), {})
    )
    if isinstance(inner, MethodType):
        args = (inner.__self__, *args)
        inner = inner.__func__
    if any(map(nnx.is_stateful, (inner, *args, *kwargs.values()))):
        return inner, args, kwargs
    return functools.partial(function), (), {}  # That keeps a callable pytree from being copied.


def _make_program(jaxpr: Jaxpr) -> Program:
    program = functools.partial(jax.core.eval_jaxpr, with_runs(jaxpr), [])
    # A `jit` round one that donates would keep it from doing so.
    return program if any(map(donates, jaxpr.eqns)) else jax.jit(program)
