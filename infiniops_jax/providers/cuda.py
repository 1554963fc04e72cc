"""Our CUDA kernels."""

import math
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax.providers.base import OperatorCall
from infiniops_jax.providers.native import NativeProvider, import_extension, install_command, is_built

_OLDEST_GPU, _HOPPER = 80, 90
_PACKET_BYTES = 16  # Of one load.
PACKET = 8  # The 16-bit values in one.
# XLA copies a layer out before its dot, which pays only for more rows than this.
_MOST_ROWS_WITH_LAYER = 256
_CHUNK_COLUMNS = 32  # Of a quantised weight.
_HEADS = ("q", "k", "v", "k_cache", "v_cache", "out", "dout")  # Of attention, read in packets.
# The grouped products, and their operands that are read in packets.
_GROUPED = {
    "grouped_mm": ("mat_a", "mat_b"),
    "fused_experts": ("hidden_states", "w1", "w1_scales", "w2", "w2_scales"),
}


def gpus() -> list[Any]:
    try:
        return jax.devices("cuda")
    except RuntimeError:
        return []


def covers(architecture: str, capability: int, compiles_ptx: bool = True) -> bool:
    """Whether code built for a CMake architecture, such as `86-real`, runs on a GPU, such as 89."""
    number, variant, kind = re.findall(r"(\d+)([af]?)-?(.*)", architecture)[0]
    if not compiles_ptx:
        return kind != "virtual" and covers(f"{number}{variant}-real", capability)
    if variant == "a":
        return capability == int(number)
    same_family = capability // 10 == int(number) // 10
    has_portable_ptx = kind != "real" and not variant
    return capability >= int(number) and (same_family or has_portable_ptx)


def _rows(gemm: OperatorCall) -> int:
    return math.prod(gemm.operands["a"].shape[:-1])


def _experts_and_width(call: OperatorCall) -> tuple[int, int]:
    w2, is_quantized = call.operands["w2"], call.operands["w2_scales"] is not None
    if is_quantized:
        return w2.shape[-4], w2.shape[-2] * _CHUNK_COLUMNS
    return w2.shape[-3], w2.shape[-1]


class CudaProvider(NativeProvider):
    """The `cuda` provider. It leaves some matrix products to XLA's dot: see `stands_alone`."""

    name = "cuda"
    platform = "cuda"

    def __init__(self) -> None:
        self.architectures: list[str] = []
        if not is_built("_cuda"):
            command = install_command("INFINIOPS_CUDA=ON", extra="[cuda]")
            self.missing = f"it was not built. To build it, run this in the checkout: {command}"
            return
        try:
            self.register(import_extension("_cuda"), "CUDA")
        except ImportError as error:
            self.missing = f"it failed to load: {error}"
        else:
            self.architectures = self.module.architectures.split(",")

    def _capabilities(self) -> list[int]:
        return [
            int(gpu.compute_capability.replace(".", ""))
            for gpu in gpus()
            if hasattr(gpu, "compute_capability")
        ]

    def _runs_wgmma(self) -> bool:
        is_built_for_it = any(each.startswith(f"{_HOPPER}a") for each in self.architectures)
        return is_built_for_it and set(self._capabilities()) == {_HOPPER}

    def _compiles_ptx(self) -> bool:
        """A driver runs the machine code of a compiler newer than itself, but cannot compile its PTX."""
        return self.module.driver_cuda_version() >= self.module.cuda_version

    def wrong_build(self) -> str | None:
        """The rebuild command, if a GPU that the kernels support has no code in this build."""
        supported = sorted({capability for capability in self._capabilities() if capability >= _OLDEST_GPU})
        for capability in supported:
            if not any(covers(each, capability, self._compiles_ptx()) for each in self.architectures):
                has_ptx = any(covers(each, capability) for each in self.architectures)
                wanted = ";".join(map(str, supported))
                command = install_command("INFINIOPS_CUDA=ON", f'CUDAARCHS="{wanted}"', extra="[cuda]")
                return (
                    f"the CUDA kernels were built for {', '.join(self.architectures)}, and this GPU is "
                    f"sm_{capability}{', whose driver is too old for their PTX' if has_ptx else ''}. "
                    f"Rebuild in the checkout: {command}"
                )
        return None

    def declines(self, call: OperatorCall) -> str | None:
        if problem := self.wrong_build():  # One command fixes it, so there is no falling back.
            raise RuntimeError(f"{call.name}: {problem}")
        if (best := max(self._capabilities(), default=_OLDEST_GPU)) < _OLDEST_GPU:
            return f"its kernels need sm_{_OLDEST_GPU} or later, and this GPU is sm_{best}"
        if call.operator.startswith("flash_attn"):
            q = call.operands["q"]
            if q.dtype == jnp.float32:
                return "its attention kernels take float16 and bfloat16, got float32"
            if q.shape[-1] % PACKET:
                return f"its head sizes are multiples of {PACKET}, got {q.shape[-1]}"
        if call.operator == "quantized_gemm" and call.operands["a"].dtype == jnp.float32:
            return "its kernels for quantised weights take float16 and bfloat16, got float32"
        if call.operator in _GROUPED and (reason := self._declines_grouped(call)):
            return reason
        return super().declines(call)

    def _declines_grouped(self, call: OperatorCall) -> str | None:
        if call.operator == "grouped_mm":
            rows = call.operands["mat_a"]
            sides = rows.shape[-1], call.outputs[0].shape[-1]
        else:
            rows, (experts, width) = call.operands["hidden_states"], _experts_and_width(call)
            sides = rows.shape[-1], width
            if experts > self.module.max_experts:
                return f"its kernels take up to {self.module.max_experts} experts, got {experts}"
        if rows.dtype == jnp.float32:
            return "its grouped products take float16 and bfloat16, got float32"
        if any(side % PACKET for side in sides):
            return f"the sides of its grouped matrices are multiples of {PACKET}, got {list(sides)}"
        return None

    def run(self, call: OperatorCall) -> Sequence[jax.Array]:
        if self.stands_alone(call) or self._pays_only_in_a_run(call):
            return call.run_definition()  # XLA's dot, which is cuBLAS.
        return super().run(call)

    def _pays_only_in_a_run(self, call: OperatorCall) -> bool:
        """With no fold and no kernel to overlap, many rows are up to a third faster in XLA's dot."""
        is_plain_gemm = call.operator == "gemm" and call.operands["layer"] is None
        return is_plain_gemm and _rows(call) > self.module.gemm_few_rows

    def stands_alone(self, call: OperatorCall) -> str | None:
        if call.operator != "gemm":
            return None
        a, b, layer = (call.operands[name] for name in ("a", "b", "layer"))
        most_rows = self.module.gemm_few_rows if layer is None else _MOST_ROWS_WITH_LAYER
        has_too_many = _rows(call) > most_rows
        for_xla = {
            "float32": a.dtype == jnp.float32,
            "`trans_a`": call.options["trans_a"],
            "a batch of weights": b.ndim > (2 if layer is None else 3),
            f"a K that is not a multiple of {PACKET}": a.shape[-1] % PACKET,
            f"over {most_rows} rows and no kernels for Hopper": has_too_many and not self._runs_wgmma(),
            f"over {most_rows} rows and an [in, out] weight whose width is not a multiple of {PACKET}": (
                has_too_many and b.shape[-1] % PACKET
            ),
        }
        return next((f"with {case}, it is XLA's dot" for case, holds in for_xla.items() if holds), None)

    def alignment(self, call: OperatorCall, operand: str) -> int:
        if call.operator == "gemm":
            # Only the kernels for few rows can read [in, out] weights from any address.
            needs_packets = call.options["trans_b"] or _rows(call) > self.module.gemm_few_rows
            return _PACKET_BYTES if operand == "a" or (operand == "b" and needs_packets) else 1
        if call.operator == "quantized_gemm":
            return _PACKET_BYTES if operand in ("a", "values", "scales") else 1
        if call.operator in _GROUPED:
            return _PACKET_BYTES if operand in _GROUPED[call.operator] else 1
        is_heads = call.operator.startswith("flash_attn") and operand in _HEADS
        return _PACKET_BYTES if is_heads else 1

    def needs_matrix(self, call: OperatorCall, operand: str) -> bool:
        if call.operator == "quantized_gemm":
            return operand == "a"
        # For TMA. With few rows, the kernel that takes any strides costs less than a copy.
        return call.operator == "gemm" and operand == "a" and _rows(call) > self.module.gemm_few_rows

    def workspace_bytes(self, call: OperatorCall) -> int:
        if call.operator == "gemm":
            return self.module.gemm_workspace_bytes(_rows(call), call.outputs[0].shape[-1])
        if call.operator == "quantized_gemm":
            size_k, may_round = call.operands["a"].shape[-1], call.options["rounds_activations"]
            return self.module.quantized_gemm_workspace_bytes(_rows(call), size_k, may_round)
        if call.operator == "grouped_mm":
            rows, groups = (call.operands[name].shape[0] for name in ("mat_a", "offs"))
            return self.module.grouped_mm_workspace_bytes(rows, groups)
        if call.operator == "fused_experts":
            slots, hidden = math.prod(call.operands["topk_ids"].shape), call.outputs[0].shape[-1]
            experts, width = _experts_and_width(call)
            return self.module.experts_workspace_bytes(slots, experts, hidden, width)
        if call.operator == "argmax":
            *rows, length = call.operands["input"].shape
            return self.module.argmax_workspace_bytes(math.prod(rows), length)
        if call.operator == "sample":
            *rows, vocabulary = call.operands["logits"].shape
            return self.module.sample_workspace_bytes(math.prod(rows), vocabulary)
        if call.operator == "pick_tokens":  # It summarises the logits both raw and adjusted.
            return 2 * self.module.sample_workspace_bytes(*call.operands["logits"].shape)
        if call.operator == "flash_attn_varlen_func":
            q, k, bounds = (call.operands[name] for name in ("q", "k", "cu_seqlens_q"))
            tokens, heads, head_size = q.shape
            longest = call.options["max_seqlen_q"], call.options["max_seqlen_k"]
            return self.module.varlen_workspace_bytes(
                bounds.shape[0] - 1, tokens, *longest, heads, k.shape[-2], head_size
            )
        if call.operator == "flash_attn_backward":
            q, k, bounds = (call.operands[name] for name in ("q", "k", "cu_seqlens_q"))
            return self.module.backward_workspace_bytes(
                bounds.shape[0] - 1, *q.shape[:2], *k.shape, call.options["deterministic"]
            )
        if call.operator == "flash_attn_with_kvcache":
            q, cache, table = (call.operands[name] for name in ("q", "k_cache", "block_table"))
            batch, queries, heads, head_size = q.shape
            capacity = cache.shape[-3] * (1 if table is None else table.shape[1])
            rotary = call.operands["rotary_cos"] is not None
            return self.module.kvcache_workspace_bytes(
                batch, queries, heads, cache.shape[-2], head_size, capacity, rotary
            )
        return 0

    def describe(self) -> dict[str, Any]:
        reason = self.missing or self.wrong_build() or (None if gpus() else "JAX sees no CUDA device")
        return {"available": reason is None, "reason": reason, "architectures": self.architectures}
