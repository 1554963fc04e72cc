"""Loads a built-in family's checkpoint, and saves one."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors
from infiniops_jax.engine.devices import Devices, pick_devices
from infiniops_jax.engine.protocol import Model
from infiniops_jax.llama.checks import require_choice
from infiniops_jax.llama.defaults import SamplingDefaults
from infiniops_jax.llama.engine_options import EngineOptions
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.eagle.recognition import declared_method, refuse_a_head, stored_method
from infiniops_jax.models.families import read_model
from infiniops_jax.models.kv_scales import with_kv_scales
from infiniops_jax.models.quantized_modules import QUANTIZATIONS, format_to_round_to, with_gptq_config
from infiniops_jax.models.rounding import round_weights
from infiniops_jax.models.saving import save_model
from infiniops_jax.models.sharding import check_size
from infiniops_jax.models.weights import DTYPES, load_weights, stored_location
from infiniops_jax.text.tokenizer import Tokenizer

# What `dtype` takes, vLLM's other names included, and what each means.
DTYPE_NAMES = {name: name for name in ("auto", *DTYPES)} | {"half": "float16", "float": "float32"}


class LoadedModel(NamedTuple):
    """A model with all that an `LLM` is made from."""

    model: Model
    weights: Any
    devices: Devices
    tokenizer: Tokenizer | None
    end_tokens: frozenset[int]
    # Under `quantization=`, it quantises the plain matrices among new weights.
    round_weights: Callable[[Any], Any] | None = None

    @property
    def sampling_defaults(self) -> SamplingDefaults:
        """They go with a built-in family's model object, from which `save_pretrained` writes them too."""
        if not isinstance(self.model, Decoder):
            return SamplingDefaults()
        return SamplingDefaults(self.model.metadata.generation, self.model.metadata.name)


def load_checkpoint(
    name: str | os.PathLike[str],
    revision: str | None,
    dtype: Any,
    load_format: str,
    quantization: str | None,
    tokenizer: Tokenizer | None,
    options: EngineOptions,
    check: Callable[[Decoder, Tokenizer | None], None] | None = None,
) -> LoadedModel:
    """`check` may refuse the model, before its weights are fetched."""
    dtype = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    require_choice("dtype", dtype, list(DTYPE_NAMES))
    require_choice("load_format", load_format, ("auto", "dummy"))
    if quantization is not None and quantization not in QUANTIZATIONS:
        raise ValueError(
            f"`quantization` must be None or one of {', '.join(QUANTIZATIONS)}, got {quantization!r:.200}. "
            "A checkpoint that is already quantised needs no option."
        )
    files = ModelFiles(name, revision)
    with files.settings("config.json", required=True) as raw:
        declared = declared_method(raw)
    refuse_a_head(files.name, declared)
    model = read_model(files, options.implementation, options.max_model_len)
    options.context_within(model.context_length)
    format_to_round_to(model, quantization)
    check_size(model.config, options.tensor_parallel_size)
    devices = pick_devices(options.implementation, options.tensor_parallel_size)
    if tokenizer is None and (path := files.find("tokenizer.json")):
        tokenizer = Tokenizer(path, files)
    if check:
        check(model, tokenizer)
    tensors = RandomTensors() if load_format == "dummy" else Safetensors(files)
    refuse_a_head(files.name, stored_method(tensors))
    model = with_stored_settings(model, files, tensors)
    format = format_to_round_to(model, quantization)
    with jax.set_mesh(None):  # A trainer's mesh may be in force, with other devices.
        weights = load_weights(model, tensors, DTYPE_NAMES[dtype], devices, format)
    rounding = (
        partial(round_weights, model, format, weights.embedding.dtype, devices.size) if format else None
    )
    return LoadedModel(model, weights, devices, tokenizer, model.metadata.end_tokens, rounding)


def with_stored_settings(model: Decoder, files: ModelFiles, tensors: Safetensors | RandomTensors) -> Decoder:
    """The model with what only its tensors tell."""
    if isinstance(tensors, RandomTensors):
        return model
    model = with_gptq_config(model, files, tensors)
    return with_kv_scales(model, tensors, stored_location(model, tensors)[0])


def save_checkpoint(folder: str | os.PathLike[str], loaded: LoadedModel) -> None:
    if not isinstance(loaded.model, Decoder):
        raise TypeError(
            f"`save_pretrained` writes only the built-in families, and {type(loaded.model).__name__} is none "
            "of them. Save `llm.weights` with a library such as Orbax."
        )
    if loaded.devices.is_multi_process:
        raise RuntimeError(
            "`save_pretrained` needs all the weights in one process, and this model is sharded over several. "
            "Save `llm.weights` with a library such as Orbax."
        )
    if not os.fspath(folder):
        raise ValueError("`folder` must be a path, got ''.")
    path = Path(folder).expanduser()
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"`save_pretrained` needs a folder, and {str(path)!r} is a file.")
    tokenizer_files = loaded.tokenizer._files.changes_to(path) if loaded.tokenizer else {}
    with jax.set_mesh(None):
        save_model(path, loaded.model, loaded.weights, loaded.end_tokens, tokenizer_files)


def load_tokenizer(given: str | os.PathLike[str] | Tokenizer | None) -> Tokenizer | None:
    if isinstance(given, Tokenizer | None):
        return given
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"`tokenizer` must be a name on the hub or a folder, got {type(given).__name__}.")
    files = ModelFiles(given)
    return Tokenizer(files.require("tokenizer.json"), files)
