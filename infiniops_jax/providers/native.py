"""Providers whose kernels are XLA FFI handlers in an extension module."""

import importlib
import importlib.util
import re
import shlex
from collections.abc import Sequence
from typing import Any

import jax
import jaxlib.version
import numpy as np

from infiniops_jax.providers.base import OperatorCall, Provider

# The types that `Binder::Option` reads.
_ATTRIBUTE_TYPES = {bool: np.bool_, int: np.int64, float: np.float32, bytes: bytes}


def install_command(*settings: str, extra: str = "") -> str:
    """The command that builds the package afresh, past pip's cache of wheels.

    Each setting is `NAME=value`. This build's other options are kept.
    """
    changed = {setting.partition("=")[0] for setting in settings}
    kept = [f"{name}={shlex.quote(value)}" for name, value in _build_options().items() if name not in changed]
    return " ".join([*kept, *settings, f'pip install --no-cache-dir ".{extra}"'])


def _build_options() -> dict[str, str]:
    return _baseline().build_options if is_built("_cpu_baseline") else {}


def _baseline() -> Any:
    """The module that every build has."""
    return importlib.import_module("infiniops_jax._cpu_baseline")


def require_operator(call: OperatorCall) -> None:
    """Raise if `INFINIOPS_OPS` left it out. One command fixes that, so nothing falls back."""
    if call.operator in _baseline().pruned:
        built = list(_baseline().handlers)
        wanted = ",".join(sorted([*built, call.operator]))
        raise RuntimeError(
            f"{call.name}: this build has only {', '.join(built)}. "
            'Pass `implementation="xla"`, or rebuild in the checkout: '
            f"{install_command(f'INFINIOPS_OPS={wanted}')}"
        )


def is_built(module: str) -> bool:
    return importlib.util.find_spec(f"infiniops_jax.{module}") is not None


def import_extension(name: str) -> Any:
    """Import one of our modules, unless its FFI headers are newer than the runtime."""
    module = importlib.import_module(f"infiniops_jax.{name}")
    installed = jaxlib.version.__version__
    if _release(module.jaxlib_version) > _release(installed):
        # Registering such a handler can stop the whole backend from starting.
        raise ImportError(
            f"infiniops_jax was built with jaxlib {module.jaxlib_version}, and {installed} is installed. "
            f"Upgrade jax, or rebuild in the checkout: {install_command()}"
        )
    return module


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def attributes_of(call: OperatorCall) -> dict[str, Any]:
    present = sum(1 << index for index, array in enumerate(call.operands.values()) if array is not None)
    return {"present": np.int64(present)} | {
        name: _ATTRIBUTE_TYPES[type(value)](value)
        for name, value in call.options.items()
        if not isinstance(value, str | tuple)  # These give outputs' dtypes and shapes, which buffers show.
    }


class NativeProvider(Provider):
    """A provider that lowers each call to the custom call `infiniops_<provider>_<operator>`."""

    module: Any = None

    def register(self, module: Any, xla_platform: str) -> None:
        self.module = module
        for operator, handler in module.handlers.items():
            jax.ffi.register_ffi_target(self.target(operator), handler, platform=xla_platform)
        if hasattr(module, "run_handler"):
            jax.ffi.register_ffi_target(self.target("run"), module.run_handler, platform=xla_platform)

    def target(self, operator: str) -> str:
        return f"infiniops_{self.name}_{operator}"

    def require_built(self, call: OperatorCall) -> None:
        if self.module is not None:
            require_operator(call)

    def workspace_bytes(self, call: OperatorCall) -> int:
        return 0

    def alignment(self, call: OperatorCall, operand: str) -> int:
        """What the bytes at which the operand's rows start must be a multiple of."""
        return 1

    def needs_matrix(self, call: OperatorCall, operand: str) -> bool:
        """Whether the operand's rows must be evenly spaced, however many axes number them."""
        return False

    def stands_alone(self, call: OperatorCall) -> str | None:
        return None if hasattr(self.module, "run_handler") else super().stands_alone(call)

    def declines(self, call: OperatorCall) -> str | None:
        arrays = [*call.outputs, *(array for array in call.operands.values() if array is not None)]
        if (rank := max(array.ndim for array in arrays)) > self.module.max_rank:
            return f"its kernels take up to {self.module.max_rank} axes, got {rank}"
        return call.has_no_kernel

    def run(self, call: OperatorCall) -> Sequence[jax.Array]:
        """Make the call that `csrc/ffi/binder.h` describes."""
        given = {name: array for name, array in call.operands.items() if array is not None}
        aliases = {list(given).index(name): len(call.outputs) + i for i, name in enumerate(call.written)}
        results = call.results
        workspace = [jax.ShapeDtypeStruct((size,), np.uint8)] if (size := self.workspace_bytes(call)) else []
        handler = jax.ffi.ffi_call(
            self.target(call.operator), results + workspace, input_output_aliases=aliases
        )
        return handler(*given.values(), **attributes_of(call))[: len(results)]
