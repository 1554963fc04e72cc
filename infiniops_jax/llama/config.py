"""What `config.json` says about a model, with transformers' defaults for absent keys."""

from dataclasses import dataclass
from typing import Any

from infiniops_jax.llama.files import ModelFiles, read_json
from infiniops_jax.llama.rope import Rope


@dataclass(frozen=True)
class Config:
    vocabulary: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    epsilon: float
    rope: Rope
    head_norms: bool
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    end_tokens: frozenset[int]
    dtype: str | None


def read_config(files: ModelFiles) -> Config:
    raw = read_json(files.require("config.json"))
    generation = read_json(files.find("generation_config.json"))
    try:
        return _parse(raw, generation)
    except (ValueError, TypeError) as error:
        raise ValueError(f"config.json of {files.name!r}: {error}.") from None


def _parse(raw: dict[str, Any], generation: dict[str, Any]) -> Config:
    def size(key: str, default: int | None = None) -> int:
        value = default if raw.get(key) is None else raw[key]
        if type(value) is not int or value < 1:
            raise ValueError(f"`{key}` must be a positive integer, got {value!r}")
        return value

    if raw.get("model_type") not in ("llama", "qwen3"):
        raise ValueError(f"`model_type` must be 'llama' or 'qwen3', got {raw.get('model_type')!r}")
    if raw.get("hidden_act", "silu") != "silu":
        raise ValueError(f"`hidden_act` must be 'silu', got {raw['hidden_act']!r}")
    if raw.get("quantization_config"):
        raise ValueError("quantised checkpoints are not supported, and this has a `quantization_config`")
    is_qwen = raw["model_type"] == "qwen3"
    hidden, heads, layers = size("hidden_size"), size("num_attention_heads"), size("num_hidden_layers")
    if is_qwen and _has_sliding_layers(raw, layers):
        raise ValueError("sliding-window layers (`use_sliding_window`) are not supported yet")
    kv_heads = size("num_key_value_heads", 32 if is_qwen and "num_key_value_heads" not in raw else heads)
    if heads % kv_heads:
        raise ValueError(f"`num_attention_heads` must be a multiple of the {kv_heads} KV heads, got {heads}")

    ends = generation.get("eos_token_id")
    if ends is None:
        ends = raw.get("eos_token_id", None if is_qwen else 2)
    return Config(
        vocabulary=size("vocab_size"),
        hidden=hidden,
        mlp=size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=size("head_dim", 128 if is_qwen else hidden // heads),
        context=size("max_position_embeddings", 32768 if is_qwen else 2048),
        epsilon=float(raw.get("rms_norm_eps", 1e-6)),
        rope=Rope.from_config(raw),
        head_norms=is_qwen,
        attention_bias=bool(raw.get("attention_bias")),
        mlp_bias=not is_qwen and bool(raw.get("mlp_bias")),
        tied=bool(raw.get("tie_word_embeddings")),
        end_tokens=frozenset([ends] if isinstance(ends, int) else ends or ()),
        dtype=raw.get("dtype") or raw.get("torch_dtype"),
    )


def _has_sliding_layers(raw: dict[str, Any], layers: int) -> bool:
    if not raw.get("use_sliding_window") or raw.get("sliding_window", 4096) is None:
        return False
    if raw.get("layer_types"):
        return "sliding_attention" in raw["layer_types"]
    return raw.get("max_window_layers", 28) < layers
