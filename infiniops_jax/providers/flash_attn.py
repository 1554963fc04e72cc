"""The installed FlashAttention-2, through its C++ functions. Nothing here imports torch until a call."""

import ctypes
import dataclasses
import importlib
import importlib.util
import json
import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from infiniops_jax.providers.base import OperatorCall
from infiniops_jax.providers.cuda import PACKET, gpus
from infiniops_jax.providers.linked.errors import LinkError, StaleBuildError
from infiniops_jax.providers.linked.symbols import demangle
from infiniops_jax.providers.native import NativeProvider, import_extension, install_command, require_operator

if TYPE_CHECKING:
    from infiniops_jax.providers.linked.resolver import Resolution

METADATA = Path(__file__).with_name("linked") / "flash_attn.yaml"
_MODULE = "_flash_attn"
_VARLEN, _KVCACHE = "flash_attn_varlen_func", "flash_attn_with_kvcache"
_ROTARY_PAIRS = 8  # It rotates 16 channels at a time.
_MOST_BLOCKS = 65535  # Sequences and heads are the second and third axes of its grid.


def _build_command() -> str:
    return install_command("INFINIOPS_FLASH_ATTN=ON", extra="[flash-attn]")


class FlashAttnProvider(NativeProvider):
    """The `flash_attn` provider. It links to the installed library when a call first needs it."""

    name = "flash_attn"
    platform = "cuda"
    page_multiple = 256

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def has(self, operator: str) -> bool:
        return operator in (_VARLEN, _KVCACHE)

    def require_built(self, call: OperatorCall) -> None:
        require_operator(call)

    @cached_property
    def _resolution(self) -> "Resolution":
        """Checks the library again: users upgrade it, and torch, after building us."""
        # Here, so that `import infiniops_jax` does not pay for PyYAML.
        from infiniops_jax.providers.linked.metadata import read_metadata
        from infiniops_jax.providers.linked.resolver import Target, resolve

        spec = importlib.util.find_spec(f"infiniops_jax.{_MODULE}")
        if spec is None or spec.origin is None:
            raise LinkError(
                f"it was not built. With flash-attn installed, run this in the checkout: {_build_command()}"
            )
        record = json.loads(Path(spec.origin).with_name(f"{_MODULE}.json").read_bytes())
        try:
            return resolve(read_metadata(METADATA), record["operators"], Target(**record["target"]))
        except StaleBuildError as error:
            raise LinkError(f"{error}. Rebuild in the checkout: {_build_command()}") from None

    @cached_property
    def missing(self) -> str | None:  # type: ignore[override]
        try:
            _ = self._resolution
        except (LinkError, OSError) as error:
            return str(error)
        return None

    def refuses(self, call: OperatorCall) -> str | None:
        if not self.has(call.operator):
            return f"it has only {_VARLEN} and {_KVCACHE}"
        q, table, cos = (call.operands.get(name) for name in ("q", "block_table", "rotary_cos"))
        k = call.operands["k" if call.operator == _VARLEN else "k_cache"]
        assert q is not None
        if call.operands.get("tree_mask") is not None:
            return "it has no `tree_mask`"
        if k.dtype not in (jnp.float16, jnp.bfloat16):
            return f"it takes float16 and bfloat16, got {k.dtype}"
        if q.shape[-1] % PACKET:
            return f"its head sizes are multiples of {PACKET}, got {q.shape[-1]}"
        if table is not None and (k.shape[-3] == 0 or k.shape[-3] % self.page_multiple):
            return f"its pages hold a multiple of {self.page_multiple} tokens, got {k.shape[-3]}"
        if table is not None and call.operator == _VARLEN and call.options["return_lse"]:
            return "its LSE is unreliable with `block_table`, so `return_attn_probs` must be False"
        if cos is not None and cos.shape[1] % _ROTARY_PAIRS:
            return f"`rotary_cos` must have a multiple of {_ROTARY_PAIRS} columns for it, got {cos.shape[1]}"
        if cos is not None and call.operands["k"].shape[1] == 0:
            return "it rotates queries only together with new keys, and `k` has none"
        return None

    def declines(self, call: OperatorCall) -> str | None:
        """Sizes are judged only here, once sharding and `vmap` have changed them."""
        if reason := self.refuses(call) or self._resolution.problems.get(call.operator):
            return reason
        if (count := max(_sequences(call), call.operands["q"].shape[-2])) > _MOST_BLOCKS:
            return f"it takes up to {_MOST_BLOCKS} sequences and heads, got {count}"
        self._load()
        return self.missing

    def _load(self) -> None:
        with self._lock:
            if self.module is None:
                try:
                    self._link()
                except (ImportError, OSError, ValueError, LinkError) as error:
                    self.missing = f"it failed to load: {error}"

    def _link(self) -> None:
        found = self._resolution
        importlib.import_module("torch")  # It loads the libraries that both others need.
        try:
            library = ctypes.CDLL(str(found.library.path))
        except OSError as error:
            raise LinkError(f"{error}. Install the flash-attn that was built for {found.runtime}") from None
        module = import_extension(_MODULE)
        for operator, symbol in found.symbols.items():
            function = module.functions[operator]
            declared, exported = (
                demangle(name).partition("(")[2] for name in (function.mangled_type, symbol)
            )
            if declared != exported:
                raise LinkError(f"{operator} passes ({declared}, and {METADATA.name} says ({exported}")
            function.link(ctypes.cast(library[symbol], ctypes.c_void_p).value)
        self.register(module, "CUDA")

    def run(self, call: OperatorCall) -> Sequence[jax.Array]:
        scale = call.options["softmax_scale"]
        if scale <= 0:  # The library would scale its mask of -inf, and skip the softcap. `q` takes the sign.
            factor, scale = (-1, -scale) if scale else (0, 1.0)
            call = dataclasses.replace(
                call,
                operands={**call.operands, "q": call.operands["q"] * factor},
                options={**call.options, "softmax_scale": scale},
            )
        return super().run(call)

    def describe(self) -> dict[str, Any]:
        reason = self.missing or (None if gpus() else "JAX sees no CUDA device")
        facts: dict[str, Any] = {"available": reason is None, "reason": reason}
        if not self.missing:
            found = self._resolution
            facts |= {
                "library": f"{found.library} on {found.runtime}",
                "operators": list(found.symbols),
                "unresolved": found.problems,
            }
        return facts


def _sequences(call: OperatorCall) -> int:
    """How many the library gets. With one query a sequence, that may be one for each row of `q`."""
    if call.operator == _KVCACHE or (
        call.options["max_seqlen_q"] == 1 and call.operands["alibi_slopes"] is None
    ):
        return call.operands["q"].shape[0]
    return call.operands["cu_seqlens_q"].shape[0] - 1
