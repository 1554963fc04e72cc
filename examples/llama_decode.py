"""A Llama decode loop with its own `jax.jit` and donation, written with the operators alone.

Usage: python examples/llama_decode.py [PROMPT] [MODEL]

MODEL is a hub name or a folder: a Llama in one safetensors file, with tied embeddings and plain RoPE.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import infiniops_jax as ops

PROMPT = sys.argv[1] if len(sys.argv) > 1 else "The capital of France is"
MODEL = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, PAGE_SIZE = 24, 16


def fetch(name: str) -> Path:
    return Path(MODEL, name) if Path(MODEL).is_dir() else Path(hf_hub_download(MODEL, name))


config = json.loads(fetch("config.json").read_text())
tokenizer = Tokenizer.from_file(str(fetch("tokenizer.json")))
weights = load_file(fetch("model.safetensors"))
layers, epsilon = config["num_hidden_layers"], config["rms_norm_eps"]
head_size = config["hidden_size"] // config["num_attention_heads"]

prompt = tokenizer.encode(PROMPT).ids
pages = -(-(len(prompt) + NEW_TOKENS) // PAGE_SIZE)
block_table = jnp.arange(pages)[None]
frequencies = config["rope_theta"] ** -(jnp.arange(0, head_size, 2) / head_size)
angles = jnp.outer(jnp.arange(pages * PAGE_SIZE), frequencies)
cos_sin = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1)


@partial(jax.jit, donate_argnames="caches")
def step(weights: dict[str, jax.Array], caches: Any, tokens: jax.Array, length: jax.Array) -> Any:
    """Append `tokens` to a sequence of `length`. Return the next token, the caches and the new length."""
    positions = length + jnp.arange(len(tokens))
    x = ops.embedding(tokens, weights["model.embed_tokens.weight"])
    residual = jnp.zeros_like(x)
    for layer in range(layers):
        params = {name.split(".")[-2]: array for name, array in weights.items() if f".{layer}." in name}

        x, residual = ops.fused_add_rms_norm(x, residual, params["input_layernorm"], epsilon)
        q, k, v = (ops.gemm(x, params[f"{name}_proj"], trans_b=True) for name in "qkv")
        q, k = ops.rotary_embedding(positions, q, k, head_size, cos_sin, is_neox=True)
        q, k, v = (array.reshape(1, len(tokens), -1, head_size) for array in (q, k, v))
        k_cache, v_cache = caches
        x, *caches = ops.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, cache_seqlens=length, block_table=block_table, causal=True, layer=layer
        )
        x = ops.gemm(x.reshape(len(tokens), -1), params["o_proj"], trans_b=True)

        x, residual = ops.fused_add_rms_norm(x, residual, params["post_attention_layernorm"], epsilon)
        gate_up = [ops.gemm(x, params[name], trans_b=True) for name in ("gate_proj", "up_proj")]
        x = ops.gemm(ops.silu_and_mul(jnp.concatenate(gate_up, axis=1)), params["down_proj"], trans_b=True)

    x, _ = ops.fused_add_rms_norm(x, residual, weights["model.norm.weight"], epsilon)
    logits = ops.gemm(
        x[-1:], weights["model.embed_tokens.weight"], trans_b=True, preferred_element_type="float32"
    )
    return ops.argmax(logits, -1), caches, length + len(tokens)


# One stacked array holds all layers. `layer=` picks one with no copy.
shape = (layers, pages, PAGE_SIZE, config["num_key_value_heads"], head_size)
caches = [jnp.zeros(shape, weights["model.norm.weight"].dtype) for _ in "kv"]
tokens, length, generated = jnp.array(prompt), jnp.int32(0), []
for _ in range(NEW_TOKENS):  # Each token stays on the device for the next step, so the host never waits.
    tokens, caches, length = step(weights, caches, tokens, length)
    generated.append(tokens)
print(PROMPT + tokenizer.decode([token.item() for token in generated]))
