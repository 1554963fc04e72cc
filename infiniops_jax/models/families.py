"""The table of the built-in families, and the choice among them for a checkpoint."""

from itertools import product

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.engine.operators import Operators
from infiniops_jax.models import (
    gemma3,
    granite,
    granite_moe,
    llama,
    minicpm,
    mistral,
    mixtral,
    olmo2,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
)
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.metadata import QUANTIZATION_KEYS, read_metadata
from infiniops_jax.models.quantized_modules import with_quantization

# By the `model_type` in config.json.
FAMILIES: dict[str, type[Decoder]] = {
    "gemma3": gemma3.Gemma3,
    "gemma3_text": gemma3.Gemma3,
    "granite": granite.Granite,
    "granitemoe": granite_moe.GraniteMoe,
    "llama": llama.Llama,
    "minicpm": minicpm.MiniCPM,
    "ministral": mistral.Mistral,
    "mistral": mistral.Mistral,
    "mixtral": mixtral.Mixtral,
    "olmo2": olmo2.Olmo2,
    "phi3": phi3.Phi3,
    "qwen2": qwen2.Qwen2,
    "qwen3": qwen3.Qwen3,
    "qwen3_moe": qwen3_moe.Qwen3Moe,
}
# In these keys of a config, a null means something else than the family's default.
_NULL_IS_A_VALUE = "num_key_value_heads", "sliding_window", "eos_token_id", "tie_word_embeddings"


def read_model(
    files: ModelFiles, implementation: str | None = None, max_model_len: int | None = None
) -> Decoder:
    """The model that a checkpoint's config describes. It reads no weights."""
    with files.settings("config.json", required=True) as whole:
        family = _family_of(whole)
        raw = family.text_config(whole)
        for settings in (whole, raw):
            _refuse_other_models(settings)
        given = {key: value for key, value in raw.items() if value is not None or key in _NULL_IS_A_VALUE}
        config = family.read_config(Settings({**family.defaults, **given}), max_model_len)
    model = family(config, Operators(implementation), metadata=read_metadata(files, raw, family.defaults))
    for settings, key in product((whole, raw), QUANTIZATION_KEYS):
        if settings.get(key):
            with files.settings("config.json"):
                quantization = settings.section(key)
                try:
                    return with_quantization(model, quantization)
                except ValueError as error:
                    raise ValueError(f"in `{key}`, {error}") from None
    return model


def _family_of(raw: Settings) -> type[Decoder]:
    names = raw.texts("architectures")

    def is_named(family: type[Decoder]) -> bool:
        # Early conversions wrote "LLaMA", and a trainer's wrapper may leave a prefix such as "FSDP".
        return any(name.lower().endswith(own.lower()) for name in names for own in family.architectures)

    if (model_type := raw.text("model_type")) is None:  # A checkpoint that brings its own code needs none.
        family = next(filter(is_named, FAMILIES.values()), None)
    else:
        family = FAMILIES.get(model_type)
    if family is None:
        raw.refuse("model_type", f"one of {', '.join(FAMILIES)}")
    if names and not is_named(family):
        raw.refuse("architectures", f"[{family.architectures[0]!r}]")
    return family


def _refuse_other_models(raw: Settings) -> None:
    if raw.get("per_layer_config"):
        raise ValueError("layers of differing shapes are not supported, and this has a `per_layer_config`")
    if raw.get("is_causal") is not None and not raw.flag("is_causal"):
        raw.refuse("is_causal", "true, because attention is causal")
