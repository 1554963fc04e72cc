"""Small random checkpoints, and a plain Llama to compare with."""

import json

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file
from scipy import special
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors
from infiniops_jax.engine.devices import Devices
from infiniops_jax.models.families import read_model
from infiniops_jax.models.weights import load_weights
from support import in_float64

END, BEGIN = 256, 257  # After the 256 bytes.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 258,
    "hidden_size": 96,
    "intermediate_size": 152,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": True,
    "eos_token_id": END,
}
QWEN3 = {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": False, "attention_bias": True}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ speaker | default('assistant') }}:{% endif %}"
)


def write_checkpoint(folder, dtype="float32", **changes):
    config, rng, tensors = CONFIG | changes, np.random.default_rng(0), {}
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim", hidden // config["num_attention_heads"])
    q, kv = size * config["num_attention_heads"], size * config["num_key_value_heads"]

    def norm(name, width):
        tensors[f"{name}.weight"] = rng.uniform(0.5, 1.5, width)

    def linear(name, outputs, inputs, bias=False):
        tensors[f"{name}.weight"] = rng.normal(size=(outputs, inputs)) * 1.5 / inputs**0.5
        if bias:
            tensors[f"{name}.bias"] = rng.normal(size=outputs) / 4

    linear("model.embed_tokens", config["vocab_size"], hidden)
    norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden)
    for prefix in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        for name, shape in {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}.items():
            linear(f"{prefix}.self_attn.{name}_proj", *shape, config.get("attention_bias"))
        for name, shape in {"gate": (mlp, hidden), "up": (mlp, hidden), "down": (hidden, mlp)}.items():
            linear(f"{prefix}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
        for name in ("input_layernorm", "post_attention_layernorm"):
            norm(f"{prefix}.{name}", hidden)
        for name in ("q_norm", "k_norm") if config["model_type"] == "qwen3" else ():
            norm(f"{prefix}.self_attn.{name}", size)

    folder.mkdir(exist_ok=True)
    save_file({name: tensor.astype(dtype) for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    _write_tokenizer(folder)
    return folder


def _write_tokenizer(folder):
    """One token a byte, so that most characters take several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BEGIN)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": {"content": "<s>"}, "chat_template": TEMPLATE})
    )


def edit_config(folder, **changes):
    edit_json(folder / "config.json", **changes)


def edit_json(path, **changes):
    """Makes the file if it is absent, and drops each key that is set to `...`."""
    content = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def shard(folder):
    """Puts layer 1 in `part-1.safetensors`, and the rest in `part-0.safetensors`."""
    tensors = load_file(folder / "model.safetensors")
    shard_of = {name: f"part-{int('layers.1' in name)}.safetensors" for name in tensors}
    for filename in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == filename}, folder / filename)
    edit_json(folder / "model.safetensors.index.json", weight_map=shard_of)
    (folder / "model.safetensors").unlink()


def save_as_on_windows(folder):
    """Gives each text file a byte-order mark and CRLF."""
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        text = path.read_text("utf-8")
        text = json.dumps(json.loads(text), indent=1) if path.suffix == ".json" else text
        path.write_text(text, "utf-8-sig", newline="\r\n")


def load_on(folder, devices=1, dtype="auto", dummy=False):
    """The weights alone, on `Devices` or on that many CPU devices."""
    files = ModelFiles(folder)
    devices = Devices(jax.devices("cpu")[:devices]) if isinstance(devices, int) else devices
    return load_weights(read_model(files), RandomTensors() if dummy else Safetensors(files), dtype, devices)


def reference_logprobs(folder, tokens, cache_dtype=None, logits=False):
    """After each token, the log-probability of every next one, or its logit."""
    config = json.loads((folder / "config.json").read_text())
    padded = np.pad(tokens, (0, -len(tokens) % 64))
    tensors = load_file(folder / "model.safetensors")
    scores = _forward(tensors, padded, config=config, cache_dtype=cache_dtype)[: len(tokens)]
    return scores if logits else special.log_softmax(scores, -1)


@in_float64
def _forward(tensors, tokens, config, cache_dtype):
    def norm(x, name):
        if f"{name}.weight" not in tensors:
            return x
        return (
            x / jnp.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * tensors[f"{name}.weight"]
        )

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def as_cached(x):
        return x.astype(cache_dtype).astype(x.dtype) if cache_dtype else x

    def rotate(x):
        half = x.shape[-1] // 2
        angles = jnp.arange(len(x))[:, None, None] / config["rope_theta"] ** (jnp.arange(half) / half)
        z = (x[..., :half] + 1j * x[..., half:]) * jnp.exp(1j * angles)
        return jnp.concatenate([z.real, z.imag], -1)

    def slides(layer):
        if not config.get("use_sliding_window"):
            return False
        if "layer_types" in config:
            return config["layer_types"][layer] == "sliding_attention"
        return layer >= config["max_window_layers"]

    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    x = tensors["model.embed_tokens.weight"][tokens]
    for index in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{index}"
        h = norm(x, f"{prefix}.input_layernorm")
        q, k, v = (
            norm(
                linear(h, f"{prefix}.self_attn.{name}_proj").reshape(len(x), count, -1),
                f"{prefix}.self_attn.{name}_norm",
            )
            for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads))
        )
        k, v = (jnp.repeat(as_cached(array), heads // kv_heads, 1) for array in (rotate(k), v))
        scores = jnp.einsum("qhd,khd->hqk", rotate(q), k) / q.shape[-1] ** 0.5
        distance = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
        seen = (distance >= 0) & (distance < (config["sliding_window"] if slides(index) else len(x)))
        weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf))
        x += linear(jnp.einsum("hqk,khd->qhd", weights, v).reshape(len(x), -1), f"{prefix}.self_attn.o_proj")
        h = norm(x, f"{prefix}.post_attention_layernorm")
        h = jax.nn.silu(linear(h, f"{prefix}.mlp.gate_proj")) * linear(h, f"{prefix}.mlp.up_proj")
        x += linear(h, f"{prefix}.mlp.down_proj")
    head = "lm_head" if "lm_head.weight" in tensors else "model.embed_tokens"
    return linear(norm(x, "model.norm"), head)
