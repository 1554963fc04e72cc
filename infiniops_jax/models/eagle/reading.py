"""The head that a checkpoint's config and the names of its tensors describe, for a given target."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors
from infiniops_jax.engine.operators import Operators
from infiniops_jax.models.config import SLIDING, Config, read_window
from infiniops_jax.models.decoder import HEAD
from infiniops_jax.models.eagle.eagle1 import Eagle1
from infiniops_jax.models.eagle.eagle3 import Eagle3
from infiniops_jax.models.eagle.head import Head, StoredNames
from infiniops_jax.models.eagle.recognition import FC_MODULES, stored_location
from infiniops_jax.models.llama import Llama, read_plain_config
from infiniops_jax.models.metadata import QUANTIZATION_KEYS
from infiniops_jax.models.minicpm import MiniCPM

_LLAMA_TYPES = "llama", "mistral", "qwen2", "qwen3"
_MINICPM_TYPES = "minicpm", "minicpm4"
_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_EAGLE3_FLAGS = "fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"


class TargetSizes(NamedTuple):
    """What a head must know of its target."""

    vocabulary: int
    width: int
    layers: int
    context: int  # The one in use.
    embedding_scale: float | None  # `None` if it is not known, and so is taken to be the head's.


def read_head(
    whole: Settings, method: str, tensors: Safetensors | RandomTensors, target: TargetSizes, ops: Operators
) -> Head:
    """It refuses a setting that it does not implement, and a head that does not fit the target."""
    raw = _flattened(whole)
    if key := next((key for key in QUANTIZATION_KEYS if raw.get(key)), None):
        raw.refuse(key, "absent, because a head that is stored quantised is not supported")
    if raw.flag("parallel_drafting"):
        raw.refuse("parallel_drafting", "false, because a head drafts one token at a time")
    is_minicpm = _is_minicpm(raw, method)
    body, first = stored_location(tensors)
    if is_minicpm:
        config = _minicpm_config(raw, first, target)
    else:
        config = _llama_config(raw, body + first, tensors, target)
    if config.vocabulary != target.vocabulary:
        raw.refuse("vocab_size", f"the target's, which is {target.vocabulary}")
    if config.layers > 1 and not first.endswith(".0."):
        raw.refuse("num_hidden_layers", f"1 for a head whose layer is `{first[:-1]}`")

    layers = tuple(first.replace(".0.", f".{index}.") for index in range(config.layers))
    fc = next((module for module in FC_MODULES if f"{body}{module}.weight" in tensors), FC_MODULES[0])
    common: dict[str, Any] = {
        "config": config,
        "ops": ops,
        "names": StoredNames(body, layers, fc),
        # A head that is not as wide as its target can borrow nothing.
        "has_embedding": f"{body}embed_tokens.weight" in tensors or config.hidden != target.width,
        "has_head": HEAD in tensors or config.hidden != target.width,
        "target_embedding_scale": target.embedding_scale or config.embedding_scale,
        "logit_scale": raw.number("logit_scale", 1),
        "draft_vocabulary": raw.integer("draft_vocab_size", config.vocabulary, most=config.vocabulary),
    }
    common["has_head"] |= common["draft_vocabulary"] != config.vocabulary
    if method == "eagle3":
        return _eagle3(raw, target, common)
    _require_width(raw, "hidden_size", target)
    if raw.flag("layernorms"):
        raw.refuse("layernorms", "false, because the format does not say which state the next step takes")
    # The authors' `bias` is on by default and vLLM has none, so without the key the tensors decide.
    fc_bias = raw.flag("bias") or raw.flag("fusion_bias")
    fc_bias |= raw.get("bias") is None and f"{body}{fc}.bias" in tensors
    return Eagle1(**common, fc_bias=fc_bias, input_norms=is_minicpm)


def _flattened(whole: Settings) -> Settings:
    """One object with every key. speculators nests the layer's config, and vLLM's form may nest EAGLE's."""
    parts = [whole.section("eagle_config"), whole]
    if whole.get("speculators_model_type") is not None:
        if not (layer := whole.section("transformer_layer_config")):
            whole.refuse("transformer_layer_config", "an object")
        # vLLM's default for this format. speculators itself always writes the key.
        parts = [Settings(norm_before_residual=True), whole, layer]
    given = {key: value for part in parts for key, value in part.items() if value is not None}
    return Settings({**Llama.defaults, **given})


def _is_minicpm(raw: Settings, method: str) -> bool:
    """MiniCPM's factors show it too, since its configs may have no `model_type`, or Llama's."""
    model_type = raw.text("model_type") or "llama"
    known = _LLAMA_TYPES + (_MINICPM_TYPES if method == "eagle" else ())
    if model_type not in known:
        raw.refuse("model_type", f"one of {', '.join(known)} in this form of head")
    return method == "eagle" and (model_type in _MINICPM_TYPES or "scale_depth" in raw)


def _llama_config(
    raw: Settings, layer: str, tensors: Safetensors | RandomTensors, target: TargetSizes
) -> Config:
    """Heads come from several trainers, whose configs do not all announce a bias or a norm that is stored."""
    config = read_plain_config(raw, target.context, partial_rope=True)
    model_type, names = raw.text("model_type") or "llama", raw.texts("architectures")

    def is_stored(name: str) -> bool:
        return layer + name in tensors

    slides = not model_type.startswith("qwen") or raw.flag("use_sliding_window")
    window, kinds = read_window(raw, config) if slides else None, raw.texts("layer_types")
    is_qwen3 = model_type == "qwen3" and not any("Llama" in name for name in names)
    return replace(
        config,
        # `layer_types` may be a copy of the target's, and so be longer.
        windows=tuple(window if kinds[i : i + 1] == [SLIDING] else None for i in range(config.layers)),
        qkv_bias=raw.flag("attention_bias") or raw.flag("qkv_bias") or is_stored("self_attn.q_proj.bias"),
        output_bias=is_stored("self_attn.o_proj.bias"),
        mlp_bias=raw.flag("mlp_bias") or is_stored("mlp.down_proj.bias"),
        head_norms=is_qwen3 or is_stored("self_attn.q_norm.weight"),
    )


def _minicpm_config(raw: Settings, first_layer: str, target: TargetSizes) -> Config:
    config = MiniCPM.read_config(raw, target.context)
    # vLLM's layout counts the head's own layers by default. CPM.cu's counts it as one more of the target's.
    depth = config.layers if first_layer.startswith("eagle_layers") else target.layers + 1
    scale = raw.number("scale_depth", 1) / math.sqrt(raw.number("mup_denominator", depth))
    return replace(config, residual_scale=scale)


def _eagle3(raw: Settings, target: TargetSizes, common: dict[str, Any]) -> Eagle3:
    reads_streams = raw.get("use_aux_hidden_state") is None or raw.flag("use_aux_hidden_state")
    has_own_width = reads_streams and "target_hidden_size" in raw
    _require_width(raw, "target_hidden_size" if has_own_width else "hidden_size", target)
    layers = _target_layers(raw, target.layers) if reads_streams else ()
    flags: dict[str, Any] = {key: raw.flag(key) for key in _EAGLE3_FLAGS}
    if flags["fc_norm"] and flags["norm_before_fc"]:
        raw.refuse("fc_norm", "false beside `norm_before_fc`")
    for key in ("use_input_layernorm_in_first_layer", "use_last_layernorm"):  # NVIDIA's.
        if key in raw and not raw.flag(key):
            raw.refuse(key, "true")
    if raw.flag("use_mtp_layernorm"):
        raw.refuse("use_mtp_layernorm", "false")
    return Eagle3(**common, **flags, target_layers=layers, target_width=target.width)


def _require_width(raw: Settings, key: str, target: TargetSizes) -> None:
    if raw.integer(key) != target.width:
        raw.refuse(key, f"the width of the target's states, which is {target.width}")


def _target_layers(raw: Settings, count: int) -> tuple[int, ...]:
    """In ascending order, in which the trainers collect the streams however the config lists them."""
    given = raw.get(_LAYER_IDS)
    layers = given or [2, count // 2, count - 3]
    is_list = isinstance(layers, list) and all(type(layer) is int for layer in layers)
    if not (is_list and len(set(layers)) == len(layers) and 0 <= min(layers) <= max(layers) <= count):
        default = "" if given else f". Without the key they would be {layers}"
        raise ValueError(
            f"`{_LAYER_IDS}` must be a list of distinct integers from 0 to {count}, for a target of "
            f"{count} layers, got {given!r:.200}{default}"
        )
    if raw.integer("num_aux_hidden_states", len(layers)) != len(layers):
        raw.refuse("num_aux_hidden_states", f"{len(layers)}, for the target's layers {layers}")
    return tuple(sorted(layers))
