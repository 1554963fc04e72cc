"""Makes a transformers model round to fp8 where a quantised model may."""

from functools import partial
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file

LARGEST = 448


def _rounded(x, scale):
    stored = (x.float() / scale).clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
    return (stored.float() * scale).to(x.dtype)


def round_activations(model, checkpoint, last_rows_left):
    """Each row that enters a layer which the checkpoint stores in fp8 is rounded, with its own scale."""

    def round_rows(module, inputs):
        early, late = inputs[0].tensor_split([-last_rows_left], dim=1)
        return torch.cat([_rounded(early, early.float().abs().amax(-1, keepdim=True) / LARGEST), late], 1)

    for key, tensor in load_file(checkpoint / "model.safetensors").items():
        if tensor.dtype == torch.float8_e4m3fn:
            model.get_submodule(key.removesuffix(".weight")).register_forward_pre_hook(round_rows)
    return model


def round_cache(model, checkpoint):
    """Keys and values are rounded as they enter the cache, with the checkpoint's scales."""

    def wrap_cache(k_scale, v_scale, module, args, kwargs):
        # The argument's name depends on the version of transformers.
        (name,) = (name for name, value in kwargs.items() if isinstance(value, transformers.Cache))

        def update(keys, values, *rest, **more):  # Both are [batch, heads, tokens, head size].
            return kwargs[name].update(_rounded(keys, k_scale), _rounded(values, v_scale), *rest, **more)

        return args, kwargs | {name: SimpleNamespace(update=update)}

    tensors = load_file(checkpoint / "model.safetensors")
    for index, layer in enumerate(model.model.layers):
        scales = (tensors[f"model.layers.{index}.self_attn.{name}_scale"] for name in "kv")
        hook = partial(wrap_cache, *(scale.to(model.device, torch.float32) for scale in scales))
        layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    return model
