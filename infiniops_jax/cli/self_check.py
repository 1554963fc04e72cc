"""Makes every built operator's example calls on each device's providers and on `xla`, and compares."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import infiniops_jax as ops
from infiniops_jax import providers
from infiniops_jax._primitive import (
    Application,
    Example,
    ExampleData,
    all_operators,
    application_of,
    operator_of,
)
from infiniops_jax.ops.flash_attn_backward import WITH_GRADIENTS

_TOLERANCE = 2**-6  # Two units in bfloat16's last place: each side rounds on its own.
_PAGE_SIZE = 16


def check_devices(devices: Sequence[Any]) -> list[str]:
    """One line a problem."""
    problems = []
    cpus = [device for device in devices if device.platform == "cpu"]
    for device in devices:
        if device in cpus[1:]:  # JAX's CPU devices are all the same processor.
            continue
        provider = providers.NATIVE_TO.get("cuda" if device in providers.cuda.gpus() else device.platform)
        if provider is None:
            continue
        if reason := provider.describe()["reason"]:
            problems.append(f"{device} lacks the {provider.name} provider: {reason}")
            continue
        problems += _check(provider, device)
    linked = providers.FLASH_ATTN
    for device in devices:
        if device in providers.cuda.gpus() and not linked.missing:
            problems += [f"{linked.name}: {problem}" for problem in _check(linked, device)]
    return list(dict.fromkeys(problems))  # An operator has several examples.


def _check(provider: providers.Provider, device: Any) -> list[str]:
    problems = []
    with jax.default_device(device):
        for operator in all_operators():
            kernel = (operator.runs_as or operator).name
            if not provider.has(kernel) or kernel in providers.CPU.module.pruned:
                continue
            for example in operator.examples.values():
                function = example.function or getattr(ops, operator.name)
                call = partial(function, **_arguments(example, provider))
                application = _application(call)
                # As flash_attn cannot read an fp8 cache, a provider may run a call on no machine.
                if provider.refuses(application.call):
                    continue
                if problem := _compare(call, provider.name):
                    problems.append(f"{operator.name} on {device} {problem}")
                elif _has_backward_kernels(application) and (
                    problem := _compare(partial(_gradients, call), provider.name)
                ):
                    problems.append(f"the backward pass of {operator.name} on {device} {problem}")
    return problems


def _arguments(example: Example, provider: providers.Provider) -> dict[str, Any]:
    """Sizes like a model's, so that the kernels take their usual paths."""
    page_size = max(_PAGE_SIZE, provider.page_multiple)
    data = ExampleData(np.random.default_rng(0), jnp.bfloat16, width=256, head_size=64, page_size=page_size)
    return example.arguments(data)


def _application(call: Callable[..., Any]) -> Application:
    (equation,) = filter(operator_of, jax.make_jaxpr(call)().eqns)
    return application_of(equation)


def _has_backward_kernels(application: Application) -> bool:
    rule = application.operator.reverse
    return rule is not None and rule.obstacle(application, WITH_GRADIENTS) is None


def _gradients(call: partial[Any], implementation: str) -> Any:
    """Of the attention call's operands, with 1 as the cotangent of every result."""
    operands = {name: call.keywords[name] for name in WITH_GRADIENTS}
    results, pull_back = jax.vjp(lambda x: call(**x, implementation=implementation), operands)
    return pull_back(jax.tree.map(jnp.ones_like, results))


def _compare(call: Callable[..., Any], implementation: str) -> str | None:
    try:
        ours, plain = (
            [np.asarray(array, np.float32) for array in jax.tree.leaves(call(implementation=name))]
            for name in (implementation, "xla")
        )
    except RuntimeError as error:
        return f"failed: {error}"
    agrees = all(np.allclose(a, b, _TOLERANCE, _TOLERANCE) for a, b in zip(ours, plain, strict=True))
    return None if agrees else "disagrees with the xla provider"
