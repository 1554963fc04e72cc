"""Checks a head's tensors, and loads them."""

import re
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from infiniops_jax.checkpoint import transfer
from infiniops_jax.checkpoint.shards import slices_in
from infiniops_jax.checkpoint.tensors import RandomTensors, Safetensors
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.eagle.eagle1 import Eagle1
from infiniops_jax.models.eagle.head import Head, HeadWeights
from infiniops_jax.models.quantized_modules import rounded_matrices
from infiniops_jax.models.unused_tensors import refuse_all
from infiniops_jax.models.weights import load_parameters

# The maps between the vocabularies, and the copies of the target that speculators trains against.
_BESIDE_THE_HEAD = re.compile(r"(model\.)?(d2t|t2d)|verifier_(norm|lm_head)\.weight")


def check_tensors(head: Head, tensors: Safetensors | RandomTensors) -> None:
    slices = slices_in(head.parameters(1))
    unused = {name for name in tensors.unused_by(slices) if not _BESIDE_THE_HEAD.fullmatch(name)}
    if isinstance(head, Eagle1):
        if head.input_norms:  # MiniCPM4's head stores a final norm that it never applies.
            unused.discard(f"{head.names.body}norm.weight")
    elif not head.target_layers:
        unused.discard(f"{head.names.body}fc.weight")
    refuse_all(tensors.name, unused)
    _target_ids(head, tensors)


def without_copies(head: Head, tensors: Safetensors | RandomTensors, target: Target) -> Head:
    """Many heads store the target's embedding or its head again, and each can be a gigabyte."""
    if not (isinstance(target.model, Decoder) and isinstance(tensors, Safetensors)):
        return head
    own, theirs = head.parameters(1), target.weights
    if own.embedding and _is_copy(tensors, own.embedding, theirs.embedding):
        head = replace(head, has_embedding=False)
    is_scaled_alike = head.config.logit_divisor == target.model.config.logit_divisor
    table = theirs.embedding if theirs.head is None else theirs.head
    if own.head and is_scaled_alike and _is_copy(tensors, own.head, table):
        head = replace(head, has_head=False)
    return head


def load_head_weights(
    head: Head, tensors: Safetensors | RandomTensors, dtype: np.dtype, devices: Devices, format: str | None
) -> HeadWeights:
    """With `format`, the layers' matrices are rounded to it."""
    parameters = head.parameters(devices.size, quantized=bool(format))
    matrices = rounded_matrices(head.config, parameters.layers, tensors, dtype, format) if format else {}
    weights = load_parameters(head.config, parameters, matrices, tensors, dtype, devices)
    ids = _target_ids(head, tensors)
    return weights._replace(target_ids=None if ids is None else devices.replicate(ids))


def _target_ids(head: Head, tensors: Safetensors | RandomTensors) -> np.ndarray | None:
    count, vocabulary = head.draft_vocabulary, head.config.vocabulary
    if count == vocabulary:  # The authors and speculators both ignore a `d2t` here.
        return None
    if isinstance(tensors, RandomTensors):
        return (np.arange(count) * vocabulary // count).astype(np.int32)
    name = "d2t" if f"{head.names.body}d2t" not in tensors else f"{head.names.body}d2t"
    offsets = tensors.find(name, ["I64", "I32"], [(count,)]).read()
    ids = np.arange(count) + offsets
    if len(outside := np.flatnonzero((ids < 0) | (ids >= vocabulary))):
        raise ValueError(
            f"In {tensors.name!r}, `i + d2t[i]` must be one of the target's {vocabulary} token ids, "
            f"got {outside[0]} + {offsets[outside[0]]}."
        )
    if len(repeated := np.flatnonzero(np.bincount(ids) > 1)):
        raise ValueError(
            f"In {tensors.name!r}, `i + d2t[i]` must differ for each `i`, got {repeated[0]} more than once."
        )
    return ids.astype(np.int32)


def _is_copy(tensors: Safetensors, parameter: Any, table: Any) -> bool:
    """Up to the rounding of either one to the other's dtype."""
    if not isinstance(table, jax.Array) or table.shape != parameter.shape:
        return False
    stored, local = tensors.find_floats(*parameter.slices), table.addressable_data(0)
    if local.shape != table.shape:
        return False
    step = min(max(transfer.BLOCK_BYTES // (4 * table.shape[1]), 1), len(table))
    block = np.empty((step, table.shape[1]), stored.dtype)
    for first in transfer.block_starts(len(table), step):
        stored.read_into(block, first, 0)
        theirs = np.asarray(jax.lax.dynamic_slice_in_dim(local, first, step))
        if not ((block == theirs.astype(block.dtype)) | (block.astype(theirs.dtype) == theirs)).all():
            return False
    return True
