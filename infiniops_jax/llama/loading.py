"""Loads a built-in family's checkpoint, and saves one."""

import os
from typing import Any, NamedTuple

import numpy as np

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors
from infiniops_jax.engine.devices import Devices, pick_devices
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.protocol import Model
from infiniops_jax.llama.checks import require_choice
from infiniops_jax.llama.engine_options import EngineOptions
from infiniops_jax.models import sharding
from infiniops_jax.models.config import read_config
from infiniops_jax.models.llama import Llama
from infiniops_jax.models.weights import DTYPES, load_weights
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


def load_checkpoint(
    name: str | os.PathLike[str], revision: str | None, dtype: Any, load_format: str, options: EngineOptions
) -> LoadedModel:
    dtype = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    require_choice("dtype", dtype, list(DTYPE_NAMES))
    require_choice("load_format", load_format, ("auto", "dummy"))
    files = ModelFiles(name, revision)
    config = read_config(files)
    options.context_within(config.context)
    sharding.check_size(config, options.tensor_parallel_size)
    devices = pick_devices(options.implementation, options.tensor_parallel_size)
    tokenizer = Tokenizer(path, files) if (path := files.find("tokenizer.json")) else None
    tensors = RandomTensors() if load_format == "dummy" else Safetensors(files)
    weights = load_weights(config, tensors, DTYPE_NAMES[dtype], devices)
    return LoadedModel(
        Llama(config, Operators(options.implementation)), weights, devices, tokenizer, config.end_tokens
    )


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    files = ModelFiles(name)
    return Tokenizer(files.require("tokenizer.json"), files)
