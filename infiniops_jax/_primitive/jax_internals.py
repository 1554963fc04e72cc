"""The parts of JAX that may change in any release. A new JAX that breaks one is handled here alone.

They are its experimental modules, the context of a lowering rule, its tracers, and the parameters
of `jit` and of its other primitives that hold jaxprs or functions.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental.custom_partitioning import ArrayMapping as ArrayMapping
from jax.experimental.custom_partitioning import CompoundFactor as CompoundFactor
from jax.experimental.custom_partitioning import SdyShardingRule as SdyShardingRule
from jax.experimental.custom_partitioning import custom_partitioning as custom_partitioning
from jax.experimental.hijax import TransformedRef as TransformedRef
from jax.experimental.xla_metadata import set_xla_metadata as set_xla_metadata
from jax.extend.core import JaxprEqn, Primitive
from jax.extend.mlir import lower_with_sharding_in_types
from jax.interpreters import ad, mlir
from jax.sharding import Sharding


class TypedRefView(TransformedRef):
    """A view of a Ref that knows its shape and dtype under `vmap` and `grad`, where JAX's own does not."""

    @classmethod
    def of(cls, view: TransformedRef) -> "TypedRefView":
        return cls(view.ref, view.transforms)

    @functools.cached_property
    def type(self) -> Any:
        return TransformedRef(jax.typeof(self.ref), self.transforms).type


class Lowering(NamedTuple):
    """One equation that is being lowered. Its `lower` methods trace a function in the equation's place."""

    platform: str | None  # `None` stands for every platform but `cpu` and `cuda`.
    context: Any  # JAX's `LoweringRuleContext`.
    values: Sequence[Any]

    @property
    def operand_types(self) -> Sequence[Any]:
        return self.context.avals_in

    @property
    def result_types(self) -> Sequence[Any]:
        return self.context.avals_out

    @property
    def can_partition(self) -> bool:
        """Whether the program runs on several devices, and this process will compile it."""
        module = self.context.module_context
        return (
            isinstance(module.axis_context, mlir.ShardingContext)  # Not so inside `shard_map`.
            and module.axis_context.num_devices > 1
            and not module.lowering_parameters.for_export
            and module.backend is not None
            and module.backend.device_count() >= module.axis_context.num_devices
        )

    @property
    def devices(self) -> tuple[Any, ...]:
        """Stand-ins for the program's devices, which JAX withholds from the lowering of our primitives.

        `custom_partitioning` uses them only as positions in the program's own list, so any will do.
        """
        module = self.context.module_context
        return tuple(module.backend.devices()[: module.axis_context.num_devices])

    def lower(self, function: Callable[..., Any]) -> Sequence[Any]:
        return mlir.lower_fun(function)(self.context, *self.values)

    def lower_with_types(self, function: Callable[..., Any], operand_types: Sequence[Any]) -> Sequence[Any]:
        return self._replace(context=self.context.replace(avals_in=operand_types)).lower(function)

    def lower_with_devices(self, function: Callable[..., Any]) -> Sequence[Any]:
        """For a function that uses `custom_partitioning`. Its results get the shardings in their types."""
        devices = self.devices
        module = self.context.module_context.replace(axis_context=mlir.ShardingContext(len(devices), devices))
        results = self._replace(context=self.context.replace(module_context=module)).lower(function)
        pairs = zip(results, self.result_types, strict=True)
        return [lower_with_sharding_in_types(self.context, *pair) for pair in pairs]


def register_lowering(primitive: Primitive, rule: Callable[..., Sequence[Any]]) -> None:
    """On every platform, `rule` gets a `Lowering` and the equation's parameters."""

    def lower(platform: str | None, context: Any, /, *values: Any, **params: Any) -> Sequence[Any]:
        return rule(Lowering(platform, context, values), **params)

    for platform in ("cpu", "cuda", None):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)


# `stop_gradient`, `checkpoint_name`, `jnp.copy`, and `pcast` to varying.
IDENTITY_PRIMITIVES = ("stop_gradient", "name", "copy", "pvary")

# The calls that matter only to derivatives, and the parameters that hold their bodies.
_DERIVATIVE_CALLS = {"remat2": "jaxpr", "custom_jvp_call": "call_jaxpr"}

# The calls and the control-flow primitives, and the parameters that hold their jaxprs.
JAXPR_PARAMS = {
    **{name: (body,) for name, body in _DERIVATIVE_CALLS.items()},
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}

CALLBACK_PRIMITIVES = ("debug_callback", "io_callback", "pure_callback")
CALLBACK_PARAM = "callback"
# Parameters that hold Python functions. Only transformations call them, except for the callbacks.
FUNCTION_PARAMS = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "custom_vmap_call": ("rule",),
    "linear_call": ("transpose_thunk",),
    "reduce": ("computation",),
    "remat2": ("policy",),
    **dict.fromkeys(CALLBACK_PRIMITIVES, (CALLBACK_PARAM,)),
}


def jit_name(equation: JaxprEqn) -> str | None:
    """The name of the function that a `jit` calls, or `None` for any other equation."""
    return equation.params["name"] if equation.primitive.name == "jit" else None


def jit_body(equation: JaxprEqn) -> Any:
    return equation.params["jaxpr"]


def donates(equation: JaxprEqn) -> bool:
    return any(equation.params.get("donated_invars", ()))


def is_plain_jit(equation: JaxprEqn) -> bool:
    """Whether it is a `jit` with no effect, donation, sharding, layout or compiler option."""
    if equation.primitive.name != "jit" or equation.effects or donates(equation):
        return False
    params = equation.params
    return not (
        any(isinstance(each, Sharding) for each in (*params["in_shardings"], *params["out_shardings"]))
        or any((*params["in_layouts"], *params["out_layouts"]))
        or params["compiler_options_kvs"]
    )


def is_derivative_call(equation: JaxprEqn) -> bool:
    """Whether it is a `checkpoint` or a `custom_jvp` that, once lowered, is just its body.

    A `checkpoint` of a backward pass is not: it keeps the compiler from reusing the forward pass.
    """
    is_call = equation.primitive.name in _DERIVATIVE_CALLS
    return is_call and not equation.effects and not equation.params.get("differentiated")


def derivative_call_body(equation: JaxprEqn) -> Any:
    return equation.params[_DERIVATIVE_CALLS[equation.primitive.name]]


def has_tangent(result: Any, argument: Any) -> bool:
    """Inside `jax.jvp`, whether a result has a tangent other than a symbolic zero, as `argument` does."""
    return _is_traced_like(result, argument) and not isinstance(result.tangent, ad.Zero)


def is_mapped(result: Any, argument: Any) -> bool:
    """Inside `jax.vmap`, whether a result has the mapped axis, as `argument` does."""
    return _is_traced_like(result, argument) and result.batch_dim is not None


def _is_traced_like(value: Any, tracer: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and value._trace is tracer._trace


def accesses_whole_ref(equation: JaxprEqn, primitive: str) -> bool:
    """Whether it is that primitive, `get` or `swap`, with no index."""
    return equation.primitive.name == primitive and equation.params["tree"].num_nodes == 1
