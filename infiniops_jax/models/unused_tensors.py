"""Tells the tensors that are part of a model from the extras that trainers save beside it."""

import re
from collections.abc import Iterable

# PEFT, DistributedDataParallel and torch.compile each put a prefix before the names, as does a
# multimodal model.
_MODEL_PART = re.compile(
    r"model\.|language_model\.|((base_model|model|module|_orig_mod)\.)*(embed_tokens|layers|norm|lm_head)\."
)
# Tables that follow from the config, Transformer Engine's scratch state, and an empty tensor that
# llm-compressor leaves beside stacked experts.
_DERIVED = re.compile(r"\.(rotary_emb|rope|freqs_cis)\b|\._extra_state$|\.experts\.novices$")
_BESIDE_THE_MODEL = re.compile(
    r"""
    ^model\.(v_head|value_head|score|optimizer)\b               # Modules that the logits do not depend on.
    | ^(model\.)?(vision_tower|multi_modal_projector)\.         # They see only images.
    | \.(exp_avg|exp_avg_sq|momentum_buffer|step|global_step)$  # An optimizer's state.
    """,
    re.VERBOSE,
)
_SHOWN = 4


def refuse_unused(model: str, unused: Iterable[str]) -> None:
    """Without one of its own tensors, a model would run and give wrong answers."""
    refuse_all(model, (name for name in unused if not _is_extra(name)))


def refuse_all(model: str, unused: Iterable[str]) -> None:
    """All but those that follow from the config."""
    if names := [name for name in unused if not _DERIVED.search(name)]:
        raise ValueError(
            f"The model that config.json describes would not use {_listed(names)}, which {model!r} stores. "
            "Correct the config or the shard index, or merge an adapter into the weights."
        )


def refuse_to_replace_extras(folder: str, stored: Iterable[str]) -> None:
    """They are never loaded, so a save could not write them back."""
    if names := [name for name in stored if _is_extra(name) and not _DERIVED.search(name)]:
        raise FileExistsError(
            f"The checkpoint in {folder!r} has {_listed(names)}, which `save_pretrained` does not write and "
            "would lose. Save to another folder."
        )


def _is_extra(name: str) -> bool:
    return not _MODEL_PART.match(name) or bool(_BESIDE_THE_MODEL.search(name))


def _listed(names: list[str]) -> str:
    shown = ", ".join(name if name.isprintable() else repr(name) for name in sorted(names)[:_SHOWN])
    return f"{shown} and {len(names) - _SHOWN} more" if len(names) > _SHOWN else shown
