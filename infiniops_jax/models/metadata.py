"""What a checkpoint says beside its model's shape. It is kept in memory, so that saving needs no file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.quantization.scheme import Readings
from infiniops_jax.checkpoint.settings import Settings

QUANTIZATION_KEYS = "quantization_config", "compression_config"  # Early llm-compressor wrote the second.
_CODE_REFERENCE = re.compile(r"(\w+)\.\w+")  # In `auto_map`: a module beside the config, and its class.


@dataclass(frozen=True)
class Quantization:
    """What a checkpoint's `quantization_config` says about a model."""

    readings: Mapping[str, Readings]  # For each module, under every name that the family's checkpoints use.
    has_kv_scales: bool

    @property
    def formats(self) -> set[str]:
        return {scheme.format for each in self.readings.values() for scheme in each if scheme}


@dataclass(frozen=True)
class CheckpointMetadata:
    """A checkpoint's `config.json` and `generation_config.json`, and what follows from them."""

    name: str  # On the hub, or the folder.
    config: Settings
    generation: Settings
    end_tokens: frozenset[int]
    dtype: str | None
    code: Mapping[str, bytes]  # The files that `auto_map` names. They are never run here.
    quantization: Quantization | None = None


def read_metadata(files: ModelFiles, config: Settings, defaults: Mapping[str, Any]) -> CheckpointMetadata:
    with files.settings("config.json"):
        end_tokens = _end_tokens(Settings({**defaults, **config}))
        dtype = config.text("dtype") or config.text("torch_dtype")
    with files.settings("generation_config.json") as generation:
        if generation.get("eos_token_id") is not None:
            end_tokens = _end_tokens(generation)

    # transformers has no class for some families, and loads them with the code that `auto_map` names.
    auto_map = config.get("auto_map")
    local = {
        key: found
        for key, value in (auto_map.items() if isinstance(auto_map, dict) else ())
        if isinstance(value, str) and (found := _CODE_REFERENCE.fullmatch(value))
    }
    code = {}
    if local and files.is_on_hub:  # This spelling names code in another repository.
        moved = {key: f"{files.name}--{found[0]}" for key, found in local.items()}
        config = Settings(config, auto_map=config["auto_map"] | moved)
    else:
        paths = [files.find(f"{found[1]}.py") for found in local.values()]
        code = {path.name: path.read_bytes() for path in paths if path}
    return CheckpointMetadata(files.name, config, generation, end_tokens, dtype, code)


def _end_tokens(raw: Settings) -> frozenset[int]:
    given = raw.value("eos_token_id", [])
    tokens = given if isinstance(given, list) else [given]
    if any(type(token) is not int for token in tokens):
        raw.refuse("eos_token_id", "an integer or a list of integers")
    return frozenset(tokens)
