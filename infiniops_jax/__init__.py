"""LLM inference operators for JAX, under their PyTorch, vLLM, ONNX and FlashAttention-2 contracts."""

from infiniops_jax.fusion import fuse
from infiniops_jax.ops.argmax import argmax
from infiniops_jax.ops.copy import copy
from infiniops_jax.ops.embedding import embedding
from infiniops_jax.ops.flash_attn_func import flash_attn_func
from infiniops_jax.ops.flash_attn_varlen_func import flash_attn_varlen_func
from infiniops_jax.ops.flash_attn_with_kvcache import flash_attn_with_kvcache
from infiniops_jax.ops.fused_add_rms_norm import fused_add_rms_norm
from infiniops_jax.ops.fused_experts import fused_experts
from infiniops_jax.ops.gelu_and_mul import gelu_and_mul
from infiniops_jax.ops.gelu_tanh_and_mul import gelu_tanh_and_mul
from infiniops_jax.ops.gemm import gemm
from infiniops_jax.ops.grouped_mm import grouped_mm
from infiniops_jax.ops.quantize import quantize
from infiniops_jax.ops.quantized_weight import QuantizedWeight
from infiniops_jax.ops.reshape_and_cache_flash import reshape_and_cache_flash
from infiniops_jax.ops.rms_norm import rms_norm
from infiniops_jax.ops.rotary_embedding import rotary_embedding
from infiniops_jax.ops.sample import sample
from infiniops_jax.ops.silu_and_mul import silu_and_mul
from infiniops_jax.ops.topk_softmax import topk_softmax
from infiniops_jax.providers import FallbackWarning

__all__ = [
    "FallbackWarning",
    "QuantizedWeight",
    "argmax",
    "copy",
    "embedding",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "fuse",
    "fused_add_rms_norm",
    "fused_experts",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemm",
    "grouped_mm",
    "quantize",
    "reshape_and_cache_flash",
    "rms_norm",
    "rotary_embedding",
    "sample",
    "silu_and_mul",
    "topk_softmax",
]
