"""What `config.json` says about a model, with transformers' defaults for absent keys."""

from dataclasses import dataclass, replace

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.models.rope import Rope, read_rope

# Each is several times the largest in a published model.
MAX_VOCABULARY = 2**24
_MAX_HIDDEN = 2**17
_MAX_MLP = 2**20
_MAX_LAYERS = 2**11
_MAX_HEADS = 2**10
_MAX_HEAD_SIZE = 2**12
_MAX_CONTEXT = 2**26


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
    windows: tuple[int | None, ...]  # For each layer, how many keys a query sees, its own included.
    head_norms: bool
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    end_tokens: frozenset[int]
    dtype: str | None


def read_config(files: ModelFiles) -> Config:
    with files.settings("config.json", required=True) as raw:
        config = _parse(raw)
    with files.settings("generation_config.json") as generation:
        if generation.get("eos_token_id") is None:
            return config
        return replace(config, end_tokens=_end_tokens(generation))


def _parse(raw: Settings) -> Config:
    _check_architecture(raw)
    is_qwen = raw["model_type"] == "qwen3"
    # The keys whose null means something else than their absence.
    absent = {"num_key_value_heads": 32, "sliding_window": 4096} if is_qwen else {"eos_token_id": 2}
    raw = Settings(absent | raw)

    hidden = raw.integer("hidden_size", most=_MAX_HIDDEN)
    layers = raw.integer("num_hidden_layers", most=_MAX_LAYERS)
    heads = raw.integer("num_attention_heads", most=_MAX_HEADS)
    kv_heads = raw.integer("num_key_value_heads", heads, most=_MAX_HEADS)
    if heads % kv_heads:
        raw.refuse("num_attention_heads", f"a multiple of the {kv_heads} KV heads")
    head_size = raw.integer("head_dim", 128 if is_qwen else hidden // heads, most=_MAX_HEAD_SIZE)
    if head_size % 2:
        raise ValueError(f"`head_dim` must be even, got {head_size}")
    context = raw.integer("max_position_embeddings", 32768 if is_qwen else 2048, most=_MAX_CONTEXT)
    return Config(
        vocabulary=raw.integer("vocab_size"),  # `load_weights` limits it, once it has checked the memory.
        hidden=hidden,
        mlp=raw.integer("intermediate_size", most=_MAX_MLP),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=context,
        epsilon=raw.number("rms_norm_eps", 1e-6, allow_zero=True),
        rope=read_rope(raw, head_size, context),
        windows=_windows(raw, layers, context) if is_qwen else (None,) * layers,
        head_norms=is_qwen,
        attention_bias=raw.flag("attention_bias"),
        mlp_bias=not is_qwen and raw.flag("mlp_bias"),
        tied=raw.flag("tie_word_embeddings"),
        end_tokens=_end_tokens(raw),
        dtype=raw.text("dtype") or raw.text("torch_dtype"),
    )


def _check_architecture(raw: Settings) -> None:
    if raw.get("model_type") not in ("llama", "qwen3"):
        raw.refuse("model_type", "'llama' or 'qwen3'")
    wanted, names = f"{raw['model_type'].capitalize()}ForCausalLM", raw.texts("architectures")
    # Early conversions wrote "LLaMA", and a trainer's wrapper may leave a prefix such as "FSDP".
    if names and not any(name.lower().endswith(wanted.lower()) for name in names):
        raw.refuse("architectures", f"[{wanted!r}]")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raw.refuse("hidden_act", "'silu'")
    if raw.get("quantization_config"):
        raise ValueError("quantised checkpoints are not supported, and this has a `quantization_config`")
    if raw.get("per_layer_config"):
        raise ValueError("layers of differing shapes are not supported, and this has a `per_layer_config`")


def _windows(raw: Settings, layers: int, context: int) -> tuple[int | None, ...]:
    kinds = raw.texts("layer_types")
    # "attention" is an older name for the first.
    if unknown := set(kinds) - {"full_attention", "sliding_attention", "attention"}:
        raise ValueError(
            f"each of `layer_types` must be 'full_attention' or 'sliding_attention', got {min(unknown)!r}"
        )
    if not raw.flag("use_sliding_window") or raw["sliding_window"] is None:
        return (None,) * layers
    window = min(raw.integer("sliding_window"), context)
    if not kinds:
        first = raw.integer("max_window_layers", 28, allow_zero=True)
        return tuple(window if index >= first else None for index in range(layers))
    if len(kinds) != layers:
        raise ValueError(f"`layer_types` must have an entry for each of {layers} layers, got {len(kinds)}")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _end_tokens(raw: Settings) -> frozenset[int]:
    given = raw.value("eos_token_id", [])
    tokens = given if isinstance(given, list) else [given]
    if any(type(token) is not int for token in tokens):
        raw.refuse("eos_token_id", "an integer or a list of integers")
    return frozenset(tokens)
