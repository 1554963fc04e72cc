"""Serves a model of your own: GPT-2 in Flax NNX, with LayerNorm, learned positions and a plain GELU.

Usage: python examples/own_model.py [PROMPT] [HUB NAME OR FOLDER]
"""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import snapshot_download
from safetensors.flax import load_file

from infiniops_jax.llama import LLM, KVLayer


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.ln_1, self.ln_2 = (nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        self.attn_c_attn = nnx.Linear(width, 3 * width, rngs=rngs)
        self.attn_c_proj = nnx.Linear(width, width, rngs=rngs)
        self.mlp_c_fc = nnx.Linear(width, 4 * width, rngs=rngs)
        self.mlp_c_proj = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array, kv: Any, layer: int) -> tuple[jax.Array, Any]:
        q, k, v = jnp.unstack(self.attn_c_attn(self.ln_1(x)).reshape(len(x), 3, self.heads, -1), axis=1)
        out, kv = kv.attend(layer, q, k, v)  # The only line that knows of the engine.
        x += self.attn_c_proj(out.reshape(x.shape))
        return x + self.mlp_c_proj(nnx.gelu(self.mlp_c_fc(self.ln_2(x)))), kv


class GPT2(nnx.Module):
    def __init__(self, config: dict[str, int], rngs: nnx.Rngs) -> None:
        width = config["n_embd"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        self.h = nnx.List([Block(width, config["n_head"], rngs) for _ in range(config["n_layer"])])
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)


class ServedGPT2:
    """The model protocol. The weights are the module's NNX state."""

    def __init__(self, graph: nnx.GraphDef[GPT2], config: dict[str, int]) -> None:
        self.graph, self.vocab_size, self.context_length = graph, config["vocab_size"], config["n_positions"]
        self.kv_layers = [KVLayer(config["n_head"], config["n_embd"] // config["n_head"])] * config["n_layer"]

    def forward(self, weights: Any, tokens: jax.Array, positions: jax.Array, kv: Any) -> tuple[Any, Any]:
        gpt2 = nnx.merge(self.graph, weights)
        x = gpt2.wte(tokens) + gpt2.wpe(positions)
        for layer, block in enumerate(gpt2.h):
            x, kv = block(x, kv, layer)
        return gpt2.ln_f(x), kv

    def logits(self, weights: Any, hidden: jax.Array) -> jax.Array:
        return nnx.merge(self.graph, weights).wte.attend(hidden)


def tensor_name(path: tuple[Any, ...]) -> str:
    """From the NNX path `("h", 0, "mlp_c_fc", "kernel")` to the checkpoint's `h.0.mlp.c_fc.weight`."""
    module = ".".join(map(str, path[:-1])).replace("_c_", ".c_")
    return f"{module}.{'bias' if path[-1] == 'bias' else 'weight'}"


prompt = sys.argv[1] if len(sys.argv) > 1 else "The best thing about JAX is"
name = sys.argv[2] if len(sys.argv) > 2 else "openai-community/gpt2"
files = ["config.json", "model.safetensors", "tokenizer.json"]
folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
config = json.loads((folder / "config.json").read_text())
tensors = {key.removeprefix("transformer."): x for key, x in load_file(folder / "model.safetensors").items()}

graph, shapes = nnx.split(nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0))))
weights = nnx.map_state(lambda path, param: param.replace(tensors[tensor_name(path)]), shapes)

# The weights are float32, and attention's GPU kernels take 16 bits.
llm = LLM.from_model(
    ServedGPT2(graph, config), weights, folder, [config["eos_token_id"]], kv_cache_dtype="float16"
)
print(prompt, end="")
for piece in llm.stream(prompt, max_new_tokens=24):
    print(piece, end="", flush=True)
print()
