"""The public function."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import Jaxpr

from infiniops_jax._primitive import is_tracing
from infiniops_jax.fusion.jaxprs import ByStructure, jitted
from infiniops_jax.fusion.rewrite import donates, with_runs

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def fuse(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Join each run of operators in `function` into one custom call.

    On Hopper, a run's kernels then overlap, and some neighbours share one. Reshapes and static slices
    between operators cost nothing. Any other JAX operation that needs a value of a run ends it.
    Results agree with the plain function's within the operators' tolerances.

    Args:
        function: One that `jax.jit` could trace. Arguments that are not JAX arrays reach it as they
            are. Operators in the `jit`, `scan`, `while_loop`, `cond` and `shard_map` that it calls count.

    Returns:
        The same function. Under `grad`, `vmap` or `jax.disable_jit()`, its operators run one by one.
    """
    if not callable(function):
        raise TypeError(f"fuse: `function` must be callable, got {type(function).__name__}.")

    @functools.wraps(function)
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if jax.config.values["jax_disable_jit"]:
            return function(*args, **kwargs)
        arrays, put_arguments = _take_arrays((args, kwargs))
        put_results: Any = None

        def flat(*tracers: jax.Array) -> list[jax.Array]:
            nonlocal put_results
            args, kwargs = put_arguments(tracers)
            results, put_results = _take_arrays(function(*args, **kwargs))
            return results

        traced = jax.make_jaxpr(flat)(*arrays)
        # A `jit` round one that donates would keep it from doing so.
        if is_tracing() or any(map(donates, traced.eqns)):
            return put_results(_evaluate(traced.jaxpr, traced.consts, arrays))
        return put_results(jitted(_evaluate, ByStructure(traced.jaxpr))(traced.consts, arrays))

    return fused


def _evaluate(jaxpr: Jaxpr, constants: list[Any], arrays: list[Any]) -> list[Any]:
    return jax.core.eval_jaxpr(with_runs(jaxpr), constants, *arrays)


def _take_arrays(tree: Any) -> tuple[list[jax.Array], Callable[[Any], Any]]:
    """Its distinct JAX arrays, and a function that makes the same tree with others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.Array)}
    numbers = {key: number for number, key in enumerate(arrays)}
    # It must not keep the arrays themselves, which may be tracers.
    places = [(numbers[id(leaf)], None) if id(leaf) in arrays else (None, leaf) for leaf in leaves]

    def put(others: Any) -> Any:
        return jax.tree.unflatten(
            structure, [leaf if number is None else others[number] for number, leaf in places]
        )

    return list(arrays.values()), put
