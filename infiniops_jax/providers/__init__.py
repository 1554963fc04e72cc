"""The providers, and the choice among them."""

import logging
import warnings

from infiniops_jax.providers.base import OperatorCall, Provider
from infiniops_jax.providers.cpu import CpuProvider
from infiniops_jax.providers.cuda import CudaProvider
from infiniops_jax.providers.flash_attn import FlashAttnProvider
from infiniops_jax.providers.native import NativeProvider

_logger = logging.getLogger("infiniops_jax")

CPU, CUDA, FLASH_ATTN, XLA = CpuProvider(), CudaProvider(), FlashAttnProvider(), Provider()
PROVIDERS = {provider.name: provider for provider in (CPU, CUDA, FLASH_ATTN, XLA)}
NATIVE_TO: dict[str | None, Provider] = {"cpu": CPU, "cuda": CUDA}

_warned: set[str] = set()


class FallbackWarning(UserWarning):
    """The warning that `implementation=None` fell back to `jax.numpy` on a platform with native kernels."""


def check_name(operator: str, implementation: object) -> None:
    if implementation not in (None, *PROVIDERS):
        names = ", ".join(map(repr, PROVIDERS))
        raise ValueError(
            f"{operator}: `implementation` must be None or one of {names}, got {implementation!r}."
        )


def check_call(implementation: str, call: OperatorCall) -> None:
    """What can be known before the platform is."""
    provider = PROVIDERS[implementation]
    if reason := provider.refuses(call):
        raise _cannot_run(
            provider, call, f"{reason}. Besides, {provider.missing}" if provider.missing else reason
        )


def page_multiple(implementation: str | None) -> int:
    """What the size of a cache's pages must be a multiple of."""
    return PROVIDERS[implementation].page_multiple if implementation else 1


def for_backward(implementation: str | None) -> str | None:
    """Who runs the backward pass of a call. We link none of flash-attn's backward functions."""
    return CUDA.name if implementation == FLASH_ATTN.name else implementation


def choose(call: OperatorCall, platform: str | None) -> Provider:
    """The named provider, or an error; for `None`, the platform's own, or `xla` with a warning."""
    provider = PROVIDERS[call.implementation] if call.implementation else NATIVE_TO.get(platform, XLA)
    if isinstance(provider, NativeProvider):
        provider.require_built(call)
    if reason := _obstacle(provider, call, platform):
        if call.implementation:
            raise _cannot_run(provider, call, reason)
        subject = "every operator" if provider.missing else call.name
        message = f"Running {subject} as plain jax.numpy, and not on the {provider.name} provider: {reason}"
        if message not in _warned:
            warnings.warn(message, FallbackWarning, stacklevel=1)
            _warned.add(message)
        provider = XLA
    _logger.debug("%s runs on the %s provider", call.operator, provider.name)
    return provider


def _cannot_run(provider: Provider, call: OperatorCall, reason: str) -> RuntimeError:
    return RuntimeError(f"{call.name}: the {provider.name} provider cannot run this call: {reason}")


def _obstacle(provider: Provider, call: OperatorCall, platform: str | None) -> str | None:
    if provider.missing:
        return provider.missing
    if provider.platform not in (None, platform):
        return (
            f"it needs a {provider.platform} device, and the operands are on {platform or 'another platform'}"
        )
    return provider.declines(call)
