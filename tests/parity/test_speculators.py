"""An EAGLE-3 head that speculators made and saved, against speculators' own logits over several steps.

It needs an older transformers than the other tests, so the parity lanes install it and run this last.
"""

import numpy as np
import pytest
import torch
import transformers
from made_families import make_family
from measures import FLOAT32_TOLERANCE, load

from support.loaded_drafts import head_logits, load_pair

eagle3 = pytest.importorskip("speculators.models.eagle3")
pytestmark = pytest.mark.providers("cpu")

STEPS, KNOWN, DRAFT_VOCABULARY = 4, 20, 600
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e3, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
# The layer's config, and speculators' options.
HEADS = {
    "plain": ({"model_type": "llama", "rope_parameters": LLAMA3}, {"norm_before_residual": True}),
    "Qwen3": ({"model_type": "qwen3", "head_dim": 32}, {"fc_norm": True, "norm_output": True}),
    "two layers": (
        {"model_type": "llama", "num_hidden_layers": 2, "attention_bias": True},
        {"norm_before_fc": True, "target_layer_ids": [1, 4], "draft_vocab_size": 1000},
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return make_family("llama", tmp_path_factory.mktemp("target"), num_hidden_layers=8)


def made_head(target, layer, options, rng):
    sizes = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 192, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    ids = torch.tensor(np.sort(rng.choice(1000, DRAFT_VOCABULARY, replace=False)))
    usual = {"draft_vocab_size": DRAFT_VOCABULARY, "norm_before_residual": False, "ttt_steps": STEPS}
    head = eagle3.Eagle3DraftModel.from_training_args(
        transformers.AutoConfig.for_model(**sizes | layer),
        t2d=torch.isin(torch.arange(1000), ids),
        d2t=ids - torch.arange(DRAFT_VOCABULARY),
        verifier_name_or_path=str(target),
        draft_attn_impl="eager",
        **usual | options,
    )
    for name, parameter in head.named_parameters():
        if "embed_tokens" not in name:
            spread = parameter.shape[-1] ** -0.5 * 1.5 if parameter.ndim == 2 else 0.3
            values = rng.normal("norm" in name, spread, parameter.shape)
            parameter.data = torch.tensor(values, dtype=torch.float32)
    return head.float().eval()


@pytest.mark.parametrize("name", HEADS)
@torch.no_grad()
def test_the_logits_are_those_of_speculators(implementation, target, tmp_path, rng, name):
    head, tokens = made_head(target, *HEADS[name], rng), rng.integers(1000, size=KNOWN + STEPS)
    head.save_pretrained(tmp_path)

    # Its forward pass takes every position's steps at once, each going on with the sequence's own tokens.
    states = load(target, "float32")(torch.tensor(tokens[None, :-1]), output_hidden_states=True).hidden_states
    streams, logits = torch.cat([states[layer] for layer in head.target_layer_ids], -1), []
    head.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0, KNOWN - 1].numpy()))
    shifted = torch.tensor(tokens[None, 1:])
    head(streams, shifted, document_ids=torch.zeros_like(shifted), ttt_steps=STEPS)
    expected = np.full((STEPS, 1000), -np.inf)
    expected[:, slice(None) if head.t2d is None else head.t2d.numpy()] = logits

    loaded, draft = load_pair(target, tmp_path, dtype="float32", implementation=implementation)
    assert list(draft.model.target_layers) == head.target_layer_ids
    np.testing.assert_allclose(head_logits(loaded, draft, tokens, STEPS), expected, atol=FLOAT32_TOLERANCE)
