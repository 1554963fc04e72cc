"""Loads the draft that `speculative_config` names: an EAGLE head, or a whole model."""

import os
import shlex
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax

from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.tensors import NoSafetensorsError, RandomTensors, Safetensors
from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.protocol import Model
from infiniops_jax.engine.speculation.protocol import EagleHead, Target
from infiniops_jax.llama.draft_fit import check_optional_members, check_tokens, state_type
from infiniops_jax.llama.loading import LoadedModel, with_stored_settings
from infiniops_jax.llama.speculative_config import SpeculativeConfig
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.eagle.head import Head
from infiniops_jax.models.eagle.reading import TargetSizes, read_head
from infiniops_jax.models.eagle.recognition import TITLES, declared_method, stored_method
from infiniops_jax.models.eagle.weights import check_tensors, load_head_weights, without_copies
from infiniops_jax.models.families import read_model
from infiniops_jax.models.quantized_modules import format_to_round_to
from infiniops_jax.models.sharding import check_size, possible_sizes
from infiniops_jax.models.weights import load_weights
from infiniops_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from infiniops_jax.llama.engine_options import EngineOptions

# `weights_only` keeps the pickle from running code. A clone parts tensors that share memory.
_CONVERSION = (
    "import pathlib, sys, torch, safetensors.torch as st; d = pathlib.Path(sys.argv[1]); "
    "st.save_file({k: v.contiguous().clone() for f in d.glob('pytorch_model*.bin') "
    "for k, v in torch.load(f, 'cpu', weights_only=True).items()}, d / 'model.safetensors')"
)


class LoadedDraft(NamedTuple):
    """A draft with its weights."""

    model: EagleHead | Model
    weights: Any
    is_sharded: bool  # Whether the weights are laid out for all the target's devices, or whole on its first.


class _FoundDraft(NamedTuple):
    """A draft that fits its target, and whose weights are yet to be read."""

    model: Head | Decoder
    tensors: Safetensors | RandomTensors
    is_sharded: bool
    format: str | None  # To round its layers to.


class DraftLoader:
    """Finds the draft once, and reads its weights after the target's."""

    def __init__(self, config: SpeculativeConfig, options: "EngineOptions", load_format: str) -> None:
        self._name, self._find = str(config.model), partial(_find, config, options, load_format)
        self._found: _FoundDraft | None = None

    @classmethod
    def of(cls, options: "EngineOptions", load_format: str = "auto") -> Self | None:
        """`None` if the options name no draft."""
        config = options.drafting
        return cls(config, options, load_format) if config and config.model else None

    def check(self, target: Decoder, tokenizer: Tokenizer | None) -> None:
        """Refuses a draft that does not fit, and reads no weights. It is a `check` for `load_checkpoint`."""
        self._found = self._find(target, target.config.hidden, tokenizer)

    def load(self, target: LoadedModel) -> LoadedDraft:
        """In the dtype of the target's states."""
        lender = Target(target.model, target.weights)
        width, dtype = state_type(lender)
        model, tensors, is_sharded, format = self._found or self._find(target.model, width, target.tokenizer)
        devices = target.devices if is_sharded else Devices([target.devices.first_local])
        with jax.set_mesh(None):  # A trainer's mesh may be in force, with other devices.
            if isinstance(model, Decoder):
                weights = load_weights(model, tensors, dtype.name, devices, format)
                return LoadedDraft(model, weights, is_sharded)
            check_optional_members(model, self._name, lender, width)
            head = without_copies(model, tensors, lender)
            return LoadedDraft(head, load_head_weights(head, tensors, dtype, devices, format), is_sharded)


def _find(
    config: SpeculativeConfig,
    options: "EngineOptions",
    load_format: str,
    target: Model,
    width: int,
    tokenizer: Tokenizer | None,
) -> _FoundDraft:
    assert config.model is not None
    size, asked = options.tensor_parallel_size, config.draft_tensor_parallel_size
    if asked not in (None, 1, size):
        raise ValueError(
            "In `speculative_config`, `draft_tensor_parallel_size` must be 1 or the target's "
            f"`tensor_parallel_size`, which is {size}, got {asked}."
        )
    files, context = ModelFiles(config.model, config.revision), options.context_within(target.context_length)
    method, tensors = _open(files, config.method, load_format)
    model: Head | Decoder
    if method == "draft_model":
        model = with_stored_settings(read_model(files, options.implementation, context), files, tensors)
        format = format_to_round_to(model, config.quantization)
    else:
        scale = target.config.embedding_scale if isinstance(target, Decoder) else None
        sizes = TargetSizes(target.vocab_size, width, len(target.kv_layers), context, scale)
        with files.settings("config.json") as raw:
            model = read_head(raw, method, tensors, sizes, Operators(options.implementation))
        check_tensors(model, tensors)
        format = config.quantization
    check_tokens(files, model.config.vocabulary, target.vocab_size, tokenizer)
    if asked:
        check_size(model.config, asked, "draft_tensor_parallel_size")
    return _FoundDraft(
        model, tensors, size > 1 and asked != 1 and size in possible_sizes(model.config), format
    )


def _open(files: ModelFiles, asked: str | None, load_format: str) -> tuple[str, Safetensors | RandomTensors]:
    """The checkpoint's method, which must be the one that was asked for, and its tensors."""
    with files.settings("config.json", required=True) as raw:
        if (method := declared_method(raw)) not in (None, "eagle", "eagle3"):
            raw.refuse("speculators_model_type", "'eagle' or 'eagle3'")
    tensors: Safetensors | RandomTensors
    if load_format == "dummy":
        method, tensors = method or asked or "draft_model", RandomTensors()
    else:
        try:
            tensors = Safetensors(files)
        except NoSafetensorsError:
            raise FileNotFoundError(_how_to_convert(files)) from None
        method = stored_method(tensors) or method or "draft_model"
    if asked not in (None, method):
        raise ValueError(
            f"The draft {files.name!r} is {TITLES[method]}, so in `speculative_config`, `method` must be "
            f"{method!r} or absent, got {asked!r}."
        )
    return method, tensors


def _how_to_convert(files: ModelFiles) -> str:
    folder, commands = files.name, []
    if files.is_on_hub:
        folder = "./" + files.name.rpartition("/")[2]
        revision = ["--revision", files.revision] if files.revision else []
        commands.append(shlex.join(["hf", "download", files.name, *revision, "--local-dir", folder]))
    commands.append(f'python -c "{_CONVERSION}" {shlex.quote(os.path.expanduser(folder))}')
    return (
        f"The draft {files.name!r} has no model.safetensors. A pytorch_model.bin is not read, because "
        f"loading a pickle can run code. Convert it, and then pass {folder!r} as the draft's `model`. "
        f"With torch 2.6 or later, run: {' && '.join(commands)}"
    )
