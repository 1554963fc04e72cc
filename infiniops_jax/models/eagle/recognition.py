"""Tells an EAGLE head's checkpoint from a whole model's."""

import re
from itertools import product

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors

TITLES = {"eagle": "an EAGLE head", "eagle3": "an EAGLE-3 head", "draft_model": "a whole model"}
_BODIES = "", "model."  # The prefixes that a head's tensors may have.
_FIRST_LAYERS = "layers.0.", "midlayer.", "eagle_layers.0.", "transformer."
FC_MODULES = "fc", "fusion_fc"
_CLASS = re.compile(r"^Eagle(3?)[A-Z]|ForCausalLMEagle(3?)$")


def declared_method(raw: Settings) -> str | None:
    """What a config says that it is. The first heads have a plain Llama's config, and give `None`."""
    if (method := raw.text("speculators_model_type")) is not None:
        return method
    classes = [found for name in raw.texts("architectures") if (found := _CLASS.search(name))]
    if classes:
        return "eagle3" if "3" in classes[0].groups() else "eagle"
    return "eagle3" if raw.get("draft_vocab_size") is not None else None


def stored_location(tensors: Safetensors | RandomTensors) -> tuple[str, str]:
    """The prefix of the body's tensors, and under it that of the first layer."""
    places = list(product(_BODIES, _FIRST_LAYERS))
    found = (place for place in places if f"{''.join(place)}post_attention_layernorm.weight" in tensors)
    return next(found, places[0])


def stored_method(tensors: Safetensors | RandomTensors) -> str | None:
    """`None` if these are no head's tensors."""
    body, layer = stored_location(tensors)
    if f"{body}{layer}hidden_norm.weight" in tensors:
        return "eagle3"
    return "eagle" if any(f"{body}{fc}.weight" in tensors for fc in FC_MODULES) else None


def refuse_a_head(name: str, method: str | None) -> None:
    """`method` is what the checkpoint's config or its tensors say."""
    if method:
        raise ValueError(
            f"{name!r} is a draft for another model, and cannot generate alone. Load the model that "
            f"it was trained for, with `speculative_config={{'model': {name!r}}}`."
        )
