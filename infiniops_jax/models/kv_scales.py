"""Reads the scales that a checkpoint has for an fp8 KV cache."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from infiniops_jax.checkpoint.tensor_file import FORMATS
from infiniops_jax.checkpoint.tensors import Safetensors
from infiniops_jax.models.decoder import Decoder

# Under a layer's attention. The later ones are ModelOpt's, early llm-compressor's, and one for both.
_NAMES = {
    "k": ("k_scale", "k_proj.k_scale", "k_proj.output_scale", "kv_scale"),
    "v": ("v_scale", "v_proj.v_scale", "v_proj.output_scale", "kv_scale"),
}
_UNUSED = "q_scale", "prob_scale"  # Queries and probabilities are never rounded to fp8 here.


def kv_scale_names(model: Decoder, body: str) -> Iterator[str]:
    """Every name that `with_kv_scales` accounts for."""
    for layer in range(model.config.layers):
        yield from (_prefix(body, layer) + name for name in (*_NAMES["k"], *_NAMES["v"], *_UNUSED))


def with_kv_scales(model: Decoder, tensors: Safetensors, body: str) -> Decoder:
    heads, quantization = model.config.kv_heads, model.metadata.quantization
    scales = np.ones((model.config.layers, 2, heads), np.float32)
    for layer, side in np.ndindex(scales.shape[:2]):
        names = [_prefix(body, layer) + name for name in _NAMES["kv"[side]]]
        name = next((name for name in names if name in tensors), names[0])
        if name in tensors or (quantization and quantization.has_kv_scales):
            shapes = [(), (1,), (heads,), (heads, 1, 1)]
            values = tensors.find(name, list(FORMATS), shapes).read().astype(np.float32).ravel()
            if not (np.isfinite(values) & (values > 0)).all():
                raise ValueError(f"The tensor {name} must be positive and finite, got {values!s:.200}.")
            scales[layer, side] = values
    if (scales == 1).all():
        return model
    by_layer = scales[..., :1] if (scales == scales[..., :1]).all() else scales
    return replace(model, cache_scales=tuple(tuple(map(tuple, layer)) for layer in by_layer.tolist()))


def _prefix(body: str, layer: int) -> str:
    return f"{body}layers.{layer}.self_attn."
