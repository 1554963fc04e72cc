"""Tells the tensors that are part of a model from the extras that trainers save beside it."""

import re
from collections.abc import Iterable

# PEFT, DistributedDataParallel and torch.compile each put a prefix before the names, as does a
# multimodal model.
_MODEL_PART = re.compile(
    r"model\.|language_model\.|((base_model|model|module|_orig_mod)\.)*(embed_tokens|layers|norm|lm_head)\."
)
_HARMLESS = re.compile(
    r"""
    \.(rotary_emb|rope|freqs_cis)\b                             # Tables that follow from the config.
    | ^model\.(v_head|value_head|score|optimizer)\b             # Modules that the logits do not depend on.
    | ^(model\.)?(vision_tower|multi_modal_projector)\.          # They see only images.
    | \.(exp_avg|exp_avg_sq|momentum_buffer|step|global_step)$  # An optimizer's state.
    | \._extra_state$                                           # Transformer Engine's, for training.
    """,
    re.VERBOSE,
)
_SHOWN = 4


def refuse_unused(model: str, unused: Iterable[str]) -> None:
    """Without one of its own tensors, a model would run and give wrong answers."""
    names = sorted(name for name in unused if _MODEL_PART.match(name) and not _HARMLESS.search(name))
    if names:
        shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:_SHOWN])
        more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
        raise ValueError(
            f"The model that config.json describes would not use {shown}{more}, which {model!r} stores. "
            "Correct the config or the shard index, or merge an adapter into the weights."
        )
