"""Attention's backward pass on PyTorch's cuDNN and FlashAttention-2 back ends, replayed as a CUDA graph."""

from collections.abc import Sequence
from typing import Any

import jax
import torch
from backward_work import TORCH_CUDNN, TORCH_FA2, Case, Prepared
from peers_torch import captured
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import mean_timer

_BACKENDS = {TORCH_CUDNN: SDPBackend.CUDNN_ATTENTION, TORCH_FA2: SDPBackend.FLASH_ATTENTION}


def prepare(who: str, case: Case, layers: Sequence[Sequence[jax.Array]]) -> Prepared:
    def forward(layer: Sequence[jax.Array]) -> tuple[Any, Any]:
        *qkv, dout = (torch.from_dlpack(array).transpose(1, 2) for array in layer)
        with sdpa_kernel(_BACKENDS[who]):
            out = torch.nn.functional.scaled_dot_product_attention(
                *(x.requires_grad_() for x in qkv), is_causal=case.is_causal, enable_gqa=case.heads.group > 1
            )
        if "ScaledDotProduct" not in (name := out.grad_fn.name()):
            raise ValueError(f"Expected the backward pass to be one attention kernel, got {name}.")
        return out, dout

    saved = list(map(forward, layers))

    # Autograd's engine would run each node on the stream of its forward pass, and not on the captured one.
    @torch.no_grad()
    def backward() -> list[Any]:
        return [out.grad_fn(dout) for out, dout in saved]

    replay = captured(backward)
    gradients = [x.transpose(1, 2).flatten() for x in backward()[0][:3]]

    def wait(_: Any, operands: Any = saved) -> None:  # The graph reads them, and does not keep them alive.
        torch.cuda.synchronize()

    return Prepared(mean_timer(replay, wait), list(map(jax.dlpack.from_dlpack, gradients)))
