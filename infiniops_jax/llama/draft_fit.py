"""What a draft must know of its target, and the checks that the two fit."""

from contextlib import suppress
from typing import Any

import jax
import numpy as np
import tokenizers

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.hub import NotCachedError
from infiniops_jax.engine.probe import PROBE_TOKENS, is_float_matrix, probe_inputs
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.engine.weights import WeightTree
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.eagle.head import Head
from infiniops_jax.models.weights import DTYPES
from infiniops_jax.text.tokenizer import Tokenizer

_MAX_PADDING = 1024  # Rows. Published tables are padded to a multiple of at most this.


def state_type(target: Target) -> tuple[int, np.dtype]:
    """The width and the dtype of the target's last states."""
    if isinstance(target.model, Decoder):  # Tracing a deep model takes a second.
        dtype = jax.dtypes.canonicalize_dtype(target.weights.embedding.dtype)
        return target.model.config.hidden, dtype
    outputs = _shapes(target, lambda w, tokens, kv: target.model.forward(w, tokens, tokens, kv))
    hidden = outputs[0] if isinstance(outputs, tuple | list) and outputs else None
    if not (is_float_matrix(hidden) and hidden is not None and hidden.dtype.name in DTYPES):
        raise ValueError(
            f"For {PROBE_TOKENS} tokens and a draft, `forward` must return `(hidden, kv)` with a `hidden` "
            f"of shape [{PROBE_TOKENS}, width] in one of {', '.join(DTYPES)}, got {outputs!r:.200}."
        )
    return hidden.shape[1], hidden.dtype


def check_optional_members(head: Head, name: str, target: Target, width: int) -> None:
    """Those that this head needs of a user's own model."""
    model, layers = target.model, head.target_layers
    if isinstance(model, Decoder):
        return

    def require(member: str, reason: str) -> None:
        if not hasattr(model, member):
            raise ValueError(
                f"The draft {name!r} {reason}. That needs a model with the method `{member}`, "
                f"and {type(model).__name__} has none."
            )

    if not head.has_embedding:
        require("embed", "has no embedding, and borrows the target's")
        embeddings = _shapes(target, lambda w, tokens, _: model.embed(w, tokens))
        if not is_float_matrix(embeddings, width):
            raise ValueError(
                f"For {PROBE_TOKENS} tokens, `embed` must return floats of shape [{PROBE_TOKENS}, {width}], "
                f"got {embeddings!r:.200}."
            )
    if layers:
        require("forward_with_streams", f"reads the streams that enter the target's layers {list(layers)}")
        outputs = _shapes(target, lambda w, t, kv: model.forward_with_streams(w, t, t, kv, layers))
        streams = outputs[2] if isinstance(outputs, tuple | list) and len(outputs) == 3 else None
        is_list = isinstance(streams, tuple | list) and len(streams) == len(layers)
        if not (is_list and all(is_float_matrix(stream, width) for stream in streams or ())):
            raise ValueError(
                f"For {PROBE_TOKENS} tokens and the layers {layers}, `forward_with_streams` must return "
                f"`(hidden, kv, streams)` with {len(layers)} streams of shape [{PROBE_TOKENS}, {width}], "
                f"got {outputs!r:.400}."
            )


def check_tokens(files: ModelFiles, own_size: int, target_size: int, tokenizer: Tokenizer | None) -> None:
    """Each id must be the same token to both. Added tokens are left out, since fine-tuning renames them."""
    own, theirs = _read_tokenizer(files), tokenizer._backend if tokenizer else None
    if own and theirs:
        added = own.get_added_tokens_decoder().keys() | theirs.get_added_tokens_decoder().keys()
        ours, targets = (_spellings(each) for each in (own, theirs))
        differing = (i for i in (ours.keys() | targets.keys()) - added if ours.get(i) != targets.get(i))
        if (token := min(differing, default=None)) is not None:
            raise ValueError(
                f"The draft {files.name!r} has another tokenizer than its target: the id {token} is "
                f"{ours.get(token)!r:.50} to the draft, and {targets.get(token)!r:.50} to the target."
            )
    if own_size == target_size:
        return
    known = theirs or own
    needed = max(_spellings(known).keys() - known.get_added_tokens_decoder(), default=-1) + 1 if known else 0
    if min(own_size, target_size) < needed or (
        abs(own_size - target_size) > _MAX_PADDING and not (own and theirs)
    ):
        raise ValueError(
            f"The `vocab_size` of the draft {files.name!r} must be the target's {target_size}, or differ "
            f"from it only by padding, got {own_size}."
        )


def _read_tokenizer(files: ModelFiles) -> tokenizers.Tokenizer | None:
    with suppress(NotCachedError):  # It is only compared, so it is not worth a refusal.
        if path := files.find("tokenizer.json"):
            try:
                return tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
            except Exception as error:  # The library raises no narrower class.
                raise ValueError(f"{path} is not a tokenizer: {error}.") from None
    return None


def _spellings(tokenizer: tokenizers.Tokenizer) -> dict[int, str]:
    return {token: text for text, token in tokenizer.get_vocab(with_added_tokens=False).items()}


def _shapes(target: Target, function: Any) -> Any:
    """Of `function(weights, tokens, kv)`."""
    tree, arrays = WeightTree.split(target.weights)
    types = [jax.ShapeDtypeStruct(each.shape, jax.dtypes.canonicalize_dtype(each.dtype)) for each in arrays]
    with jax.set_mesh(None):
        return jax.eval_shape(lambda arrays: function(tree.join(arrays), *probe_inputs(target.model)), types)
