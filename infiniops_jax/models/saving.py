"""Saves a built-in family's weights and config as transformers would."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, product, starmap
from pathlib import Path
from typing import Any

import jax
import numpy as np

from infiniops_jax.checkpoint import transfer
from infiniops_jax.checkpoint.shards import Parameter
from infiniops_jax.checkpoint.writing import json_bytes, stored_names, write_checkpoint
from infiniops_jax.engine.packed_weights import is_quantized
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.metadata import QUANTIZATION_KEYS
from infiniops_jax.models.parameters import Weights
from infiniops_jax.models.unused_tensors import refuse_to_replace_extras
from infiniops_jax.models.weights import DTYPES


def save_model(
    folder: Path,
    model: Decoder,
    weights: Weights,
    end_tokens: frozenset[int],
    other_files: Mapping[str, bytes | None],
) -> None:
    """Of `other_files`, those that are `None` are removed from the folder."""
    if is_quantized(weights):
        raise ValueError(
            "`save_pretrained` writes only 16- and 32-bit weights, and this model's are quantised. Keep the "
            "checkpoint that it was loaded from, or store the `parts()` of each `QuantizedWeight`."
        )
    refuse_to_replace_extras(str(folder), stored_names(folder))
    leaves = list(zip(jax.tree.leaves(model.parameters_of(weights)), jax.tree.leaves(weights), strict=True))
    dtypes = defaultdict(set)
    for parameter, array in leaves:
        for expert, each in product(range(parameter.experts or 1), parameter.slices):
            shape = (each.experts, *each.shape) if each.is_in_stack else each.shape
            dtypes[each.name_for(expert), shape].add(array.dtype.name)
    for (name, _), found in dtypes.items():
        if len(found) > 1 or not found <= set(DTYPES):
            raise ValueError(
                f"To be saved, {name} must have one dtype of {', '.join(DTYPES)}, "
                f"got {', '.join(sorted(found))}."
            )
    tensors = {name: jax.ShapeDtypeStruct(shape, found.pop()) for (name, shape), found in dtypes.items()}
    # The slices of a fused tensor follow each other in the weights, as they must in the file.
    contents = chain.from_iterable(starmap(_slice_values, leaves))
    generation = {"generation_config.json": json_bytes(_generation_config(model, end_tokens))}
    files = {**other_files, **model.metadata.code, **generation}
    write_checkpoint(folder, _config(model, weights), tensors, contents, files)


def _slice_values(parameter: Parameter, array: jax.Array) -> Iterator[np.ndarray]:
    matrices = transfer.fetch(array).reshape(-1, *parameter.matrix_shape)
    for matrix, (first, each) in product(matrices, parameter.first_rows()):
        yield matrix[first : first + len(each.rows), : len(each.columns)]


def _config(model: Decoder, weights: Weights) -> dict[str, Any]:
    config, dtype = dict(model.metadata.config), weights.embedding.dtype.name
    for key in ("transformers_weights", *QUANTIZATION_KEYS):
        config.pop(key, None)
    config["architectures"] = [
        name for name in model.architectures if name in (config.get("architectures") or ())
    ] or [model.architectures[0]]
    # transformers 4 reads the second name for the dtype.
    return config | {"dtype": dtype, "torch_dtype": dtype, "tie_word_embeddings": weights.head is None}


def _generation_config(model: Decoder, end_tokens: frozenset[int]) -> dict[str, Any]:
    """It lists every end token in use, so that transformers stops where `LLM` does."""
    config, generation = model.metadata.config, model.metadata.generation
    saved = dict(generation) or {
        key: config[key] for key in ("bos_token_id", "pad_token_id") if key in config
    }
    listed = generation.value("eos_token_id", [])
    listed = listed if isinstance(listed, list) else [listed]
    if missing := sorted((model.metadata.end_tokens | end_tokens) - set(listed)):
        saved["eos_token_id"] = [*listed, *missing]
    return saved
