"""The settings of a decoder, and the keys of `config.json` that the families read in the same way."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.models.rope import Rope

# Each is several times the largest in a published model.
MAX_VOCABULARY = 2**24
_MAX_HIDDEN = 2**17
_MAX_MLP = 2**20
_MAX_EXPERTS = 2**12
_MAX_LAYERS = 2**11
_MAX_HEADS = 2**10
_MAX_HEAD_SIZE = 2**12
_MAX_CONTEXT = 2**26

FULL, SLIDING = "full_attention", "sliding_attention"
_EXPERT_COUNT_KEYS = "num_experts", "num_local_experts"
_SHARED_EXPERT_KEYS = (
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "n_shared_experts",
    "num_shared_experts",
)


@dataclass(frozen=True, kw_only=True)
class Experts:
    """The MLPs among which a layer's router chooses."""

    count: int
    per_token: int
    width: int
    renormalize: bool  # Whether a token's weights sum to 1.
    dense_layers: frozenset[int] = frozenset()  # They have one MLP, and no router.


@dataclass(frozen=True, kw_only=True)
class Config:
    """A decoder's sizes and settings. Each family sets those that its diagram uses."""

    vocabulary: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    epsilon: float
    tied: bool
    windows: tuple[int | None, ...]  # For each layer, how many keys a query sees, its own included.
    ropes: tuple[Rope, ...] = ()  # For each layer.
    qkv_bias: bool = False
    output_bias: bool = False  # Of attention's last projection.
    mlp_bias: bool = False
    head_norms: bool = False  # An RMSNorm of each head's query and key.
    softmax_scale: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # Of a branch's output.
    logit_divisor: float = 1.0
    experts: Experts | None = None

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer not in self.experts.dense_layers

    @property
    def mlp_widths(self) -> set[int]:
        experts, layers = self.experts, range(self.layers)
        return {experts.width if experts and self.has_experts(index) else self.mlp for index in layers}


def read_sizes(raw: Settings) -> Config:
    """A config with no window, RoPE or bias yet. `raw` has the family's defaults for absent keys."""
    hidden = raw.integer("hidden_size", most=_MAX_HIDDEN)
    layers = raw.integer("num_hidden_layers", most=_MAX_LAYERS)
    heads = raw.integer("num_attention_heads", most=_MAX_HEADS)
    kv_heads = raw.integer("num_key_value_heads", heads, most=_MAX_HEADS)
    if heads % kv_heads:
        raw.refuse("num_attention_heads", f"a multiple of the {kv_heads} KV heads")
    head_size = raw.integer("head_dim", hidden // heads, most=_MAX_HEAD_SIZE)
    if head_size % 2:
        raise ValueError(f"`head_dim` must be even, got {head_size}")
    # "attention" is an older name for the first.
    if unknown := set(raw.texts("layer_types")) - {FULL, SLIDING, "attention"}:
        raise ValueError(f"each of `layer_types` must be {FULL!r} or {SLIDING!r}, got {min(unknown)!r}")
    return Config(
        vocabulary=raw.integer("vocab_size"),  # `load_weights` limits it, once it has checked the memory.
        hidden=hidden,
        mlp=raw.integer("intermediate_size", most=_MAX_MLP),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        context=raw.integer("max_position_embeddings", most=_MAX_CONTEXT),
        epsilon=raw.number("rms_norm_eps", allow_zero=True),
        tied=raw.flag("tie_word_embeddings"),
        windows=(None,) * layers,
    )


def read_experts(raw: Settings, count: int, width_key: str, renormalize: bool = True) -> Experts:
    """`count` is the family's default."""
    for key in _SHARED_EXPERT_KEYS:
        if raw.get(key):
            raw.refuse(key, "absent or 0, because shared experts are not supported")
    counts = {raw.integer(key, most=_MAX_EXPERTS) for key in _EXPERT_COUNT_KEYS if key in raw}
    if len(counts) > 1:
        raw.refuse("num_local_experts", f"the same as `num_experts`, {raw['num_experts']}")
    count = counts.pop() if counts else count
    if (per_token := raw.integer("num_experts_per_tok")) > count:
        raw.refuse("num_experts_per_tok", f"at most the {count} experts")
    width = raw.integer(width_key, most=_MAX_MLP)
    return Experts(count=count, per_token=per_token, width=width, renormalize=renormalize)


def require_silu(raw: Settings) -> None:
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raw.refuse("hidden_act", "'silu'")


def read_window(raw: Settings, config: Config) -> int | None:
    return None if raw.get("sliding_window") is None else min(raw.integer("sliding_window"), config.context)


def with_one_window(raw: Settings, config: Config) -> Config:
    """For a family in which all layers slide or none does."""
    if (window := read_window(raw, config)) and not all(
        read_sliding_layers(raw, config.layers, lambda _: True)
    ):
        raw.refuse(
            "layer_types", f"absent or all {SLIDING!r}, because this family's window is on every layer"
        )
    return replace(config, windows=(window,) * config.layers)


def read_sliding_layers(raw: Settings, layers: int, by_default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer slides: by `layer_types`, or else by the family's rule for a layer's index."""
    if not (kinds := raw.texts("layer_types")):
        return [by_default(index) for index in range(layers)]
    if len(kinds) != layers:
        raise ValueError(f"`layer_types` must have an entry for each of {layers} layers, got {len(kinds)}")
    return [kind == SLIDING for kind in kinds]
