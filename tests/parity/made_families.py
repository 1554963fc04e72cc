"""A small made checkpoint of each family, with the head size of a published model.

Every window and original context is `ORIGINAL` tokens or less.
"""

import json

import numpy as np
import torch
import transformers
from measures import minicpm_as_granite
from models import random_model

ORIGINAL = 32
_SIZES = {
    "vocab_size": 1000,
    "hidden_size": 256,
    "intermediate_size": 304,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,  # Four devices must repeat them.
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "eos_token_id": 1,
}


def _longrope(pairs, **more):
    return {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(1.5, 30, pairs).tolist(),
        "original_max_position_embeddings": ORIGINAL,
        **more,
    }


_GEMMA = {
    "head_dim": 256,
    "query_pre_attn_scalar": 144,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    },
}
_PADDED = {"intermediate_size": 298}  # On four devices.
_PHI = {"model_type": "phi3", "original_max_position_embeddings": ORIGINAL}
SETTINGS = {
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, **_PADDED},
    "qwen3": {"model_type": "qwen3", "head_dim": 128},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 24,
        "max_window_layers": 1,
    },
    "mistral": {"model_type": "mistral", "head_dim": 128, "sliding_window": 24},
    "gemma3": {"model_type": "gemma3_text", **_GEMMA},
    "phi3": _PHI | {"hidden_size": 384, "sliding_window": 31, "rope_parameters": _longrope(48)},
    "phi4": _PHI | _PADDED | {"head_dim": 64, "rope_parameters": _longrope(24, partial_rotary_factor=0.75)},
    "olmo2": {"model_type": "olmo2", "attention_bias": True},
    "granite": {
        "model_type": "granite",
        "attention_bias": True,
        "mlp_bias": True,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 1 / 16,
        "logits_scaling": 0.7,
    },
    "minicpm": {
        "model_type": "minicpm",
        "scale_emb": 12,
        "scale_depth": 1.3,
        "dim_model_base": 192,
        "tie_word_embeddings": True,
        "rope_parameters": _longrope(32),
    },
}
FAMILIES = list(SETTINGS)
_QWEN3_MOE = {"model_type": "qwen3_moe", "head_dim": 128, "num_experts": 16, "num_experts_per_tok": 4}
EXPERT_SETTINGS = {
    "qwen3_moe": _QWEN3_MOE | {"moe_intermediate_size": 96, "norm_topk_prob": True},
    # Only layer 1 has experts. On several devices they are padded.
    "qwen3_moe-mixed": _QWEN3_MOE
    | {"moe_intermediate_size": 40, "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    | {"use_sliding_window": True, "sliding_window": 24, "attention_bias": True},
    "mixtral": {"model_type": "mixtral", "intermediate_size": 128, "sliding_window": 24},
    "granitemoe": SETTINGS["granite"]
    | {"model_type": "granitemoe", "intermediate_size": 64, "num_experts_per_tok": 3, "mlp_bias": False},
}


def make_family(name, folder, adjust=None, hub_names=True, **changes):
    """In bfloat16, so that every dtype loads the same values."""
    text = json.dumps(_SIZES | (SETTINGS | EXPERT_SETTINGS)[name] | changes)
    settings = json.loads(text)
    is_minicpm = name == "minicpm"
    config = minicpm_as_granite(settings) if is_minicpm else transformers.AutoConfig.for_model(**settings)
    model = random_model(config)
    _adjust_norms(model.model, is_gemma=name == "gemma3")
    if name == "olmo2":  # No norm follows its embedding, which the branches would drown.
        model.model.embed_tokens.weight.data *= 16
    if adjust:
        adjust(model.model)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=hub_names)
    if is_minicpm:
        (folder / "config.json").write_text(text)
    return folder


def multimodal_gemma():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=json.loads(json.dumps(_SIZES | _GEMMA)),
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    model = random_model(config)
    _adjust_norms(model.model.language_model, is_gemma=True)
    return model


@torch.no_grad()
def _adjust_norms(body, is_gemma):
    # With a tied head and a positive final norm, a random model would only repeat its last token.
    body.norm.weight[::2] *= -1
    for key, parameter in body.named_parameters():
        if is_gemma and "norm" in key:
            parameter -= 1
