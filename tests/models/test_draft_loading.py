"""Which drafts fit a target, and how the others are refused before any weights are read."""

import json
from functools import partial

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infiniops_jax.checkpoint.tensors import Safetensors
from infiniops_jax.engine.devices import pick_devices
from infiniops_jax.llama import LLM
from infiniops_jax.llama.loading import LoadedModel
from support.checkpoints import edit_config, reference_logprobs, write_checkpoint
from support.drafts import FORMS, LAYER_IDS, MINICPM, draft_logits, write_head
from support.hub import NAME, run_without_hub, write_cache
from support.loaded_drafts import head_logits, load_pair, whole_sequence

pytestmark = [pytest.mark.providers("cpu"), pytest.mark.usefixtures("implementation")]


@pytest.fixture
def target(tmp_path):
    return write_checkpoint(tmp_path / "target")


@pytest.fixture
def assert_refused(monkeypatch):
    def check(target, draft, text, size=1, **keys):
        monkeypatch.setattr(Safetensors, "load", lambda *_: pytest.fail("Weights were read."))
        with pytest.raises(ValueError, match=text) as refusal:
            LLM(target, tensor_parallel_size=size, speculative_config={"model": draft, **keys})
        assert "\n" not in str(refusal.value)  # The command line shows one line.

    return check


def edit_tensors(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: each for name, each in tensors.items() if each is not ...}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("form", "changes", "text"),
    [
        ("eagle", {"hidden_size": 48}, "`hidden_size` must be the width of the target's states, which is 96"),
        ("eagle3", {"hidden_size": 48}, "`hidden_size` must be the width"),
        ("eagle3", {"target_hidden_size": 64}, "`target_hidden_size` must be the width .* got 64"),
        ("eagle3", {"vocab_size": 300}, "`vocab_size` must be the target's, which is 258, got 300"),
        ("eagle3", {"draft_vocab_size": 300}, "`draft_vocab_size` must be at most 258"),
        ("eagle3", {"draft_vocab_size": 100}, r"lm_head.weight must be \[100, 96\]"),
        ("eagle3", {LAYER_IDS: [0, 3]}, f"`{LAYER_IDS}` must be .* from 0 to 2.* got .0, 3."),
        ("eagle3", {LAYER_IDS: [1, 1]}, "distinct"),
        ("eagle3", {LAYER_IDS: "0, 1"}, "must be a list"),
        ("eagle3", {LAYER_IDS: ...}, r"Without the key they would be \[2, 1, -1\]"),
        ("eagle3", {LAYER_IDS: [0, 1, 2]}, r"fc.weight must be \[96, 288\], got \[96, 192\]"),
        ("eagle3", {"num_aux_hidden_states": 3}, "`num_aux_hidden_states` must be 2"),
        (
            "eagle3",
            {"num_hidden_layers": 2},
            "`num_hidden_layers` must be 1 for a head whose layer is `midlayer`",
        ),
        ("eagle3", {"fc_norm": True}, "has no tensor fc_norm.0.weight"),
        ("eagle3", {"fc_norm": True, "norm_before_fc": True}, "`fc_norm` must be false beside"),
        ("eagle3", {"norm_output": "yes"}, "`norm_output` must be true or false"),
        ("eagle3", {"eagle_config": {"use_last_layernorm": False}}, "`use_last_layernorm` must be true"),
        ("eagle3", {"eagle_config": {"use_mtp_layernorm": True}}, "`use_mtp_layernorm` must be false"),
        ("eagle3", {"parallel_drafting": True}, "`parallel_drafting` must be false"),
        ("eagle3", {"model_type": "deepseek_v3"}, "`model_type` must be one of llama, .* got 'deepseek_v3'"),
        ("eagle3", {"quantization_config": {"quant_method": "fp8"}}, "`quantization_config` must be absent"),
        ("eagle3", {"hidden_act": "gelu"}, "`hidden_act` must be 'silu'"),
        ("eagle", {"bias": False}, "would not use fc.bias"),
        ("eagle_speculators", {"fusion_bias": True}, "has no tensor fusion_fc.bias"),
        ("eagle_speculators", {"layernorms": True}, "`layernorms` must be false"),
        (
            "eagle3_speculators",
            {"speculators_model_type": "peagle"},
            "must be 'eagle' or 'eagle3', got 'peagle'",
        ),
        (
            "eagle3_speculators",
            {"transformer_layer_config": ...},
            "`transformer_layer_config` must be an object",
        ),
    ],
)
def test_a_heads_config_is_refused_by_its_key(assert_refused, target, tmp_path, form, changes, text):
    head = write_head(tmp_path / "head", target, form)
    edit_config(head, **changes)
    assert_refused(target, head, text)


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"d2t": ...}, "has no tensor d2t"),
        ({"d2t": np.full(193, 66)}, "must be one of the target's 258 token ids, got 192 [+] 66"),
        ({"d2t": np.full(193, -1)}, "got 0 [+] -1"),
        ({"d2t": np.eye(193, dtype=int)[7]}, "got 8 more than once"),
        ({"d2t": np.zeros(193, np.float32)}, "d2t must be int64 or int32"),
        ({"lm_head.weight": ...}, "has no tensor lm_head.weight"),
        ({"mask_hidden": np.zeros(3)}, "would not use mask_hidden"),
        ({"input_norm.weight": np.zeros(192)}, "would not use input_norm.weight"),
    ],
)
def test_a_heads_tensor_is_refused_by_its_name(assert_refused, target, tmp_path, changes, text):
    head = write_head(tmp_path / "head", target, "eagle3")
    edit_tensors(head, **changes)
    assert_refused(target, head, text)


@pytest.mark.parametrize(
    ("form", "method", "text"),
    [
        ("eagle", "eagle3", "is an EAGLE head, so .* `method` must be 'eagle' or absent, got 'eagle3'"),
        ("eagle", "draft_model", "is an EAGLE head"),
        ("eagle3", "eagle", "is an EAGLE-3 head"),
        (None, "eagle", "is a whole model, so .* must be 'draft_model'"),
    ],
)
def test_the_method_must_be_the_checkpoints(assert_refused, target, tmp_path, form, method, text):
    assert_refused(
        target, write_head(tmp_path / "head", target, form) if form else target, text, method=method
    )


def test_a_drafts_devices_are_one_or_the_targets(assert_refused, target, tmp_path):
    head = write_head(tmp_path / "head", target, "eagle", num_attention_heads=3, num_key_value_heads=1)
    refused = partial(assert_refused, target, head, size=2)
    refused(
        "must be 1 or the target's `tensor_parallel_size`, which is 2, got 3", draft_tensor_parallel_size=3
    )
    refused(
        "`draft_tensor_parallel_size` must divide the model's 3 query heads", draft_tensor_parallel_size=2
    )


@pytest.mark.parametrize("form", FORMS)
def test_a_head_alone_says_that_it_is_a_draft(tmp_path, form):
    head = write_head(tmp_path / "head", write_checkpoint(tmp_path / "target", **MINICPM), form)
    with pytest.raises(ValueError, match=r"is a draft for another model.*speculative_config=\{'model': "):
        LLM(head)


def test_a_model_with_a_value_head_named_fc_is_no_draft(target):
    edit_tensors(target, **{"fc.weight": np.zeros((1, 96), np.float32)})
    assert len(load_pair(target, target)[1].model.kv_layers) == 2


def test_a_pickle_on_the_hub_is_refused_with_the_command_that_fetches_it(target, tmp_path):
    head = write_head(tmp_path / "head", target, "eagle")
    (head / "model.safetensors").rename(head / "pytorch_model.bin")
    cache = write_cache(tmp_path / "cache", head)
    for name in ("model.safetensors", "model.safetensors.index.json"):  # As the client records an absence.
        absent = next(cache.iterdir()) / ".no_exist" / ("1" * 40) / name
        absent.parent.mkdir(parents=True, exist_ok=True)
        absent.touch()
    script = f"""
from infiniops_jax.llama import LLM
try:
    LLM({str(target)!r}, speculative_config={{"model": {NAME!r}, "revision": "main"}})
except FileNotFoundError as error:
    print(error)
"""
    message = run_without_hub(script, cache, "offline")
    assert f"run: hf download {NAME} --revision main --local-dir ./model && python -c " in message
    assert message.strip().endswith('" ./model')


def small_model(folder, has_tokenizer=True, **changes):
    write_checkpoint(folder, "float16", hidden_size=48, num_hidden_layers=1, **changes)
    if not has_tokenizer:
        (folder / "tokenizer.json").unlink()
    return folder


@pytest.mark.parametrize(
    ("vocabulary", "has_tokenizer"), [(258, False), (320, False), (256, True), (4096, True)]
)
def test_a_draft_model_may_differ_by_padding(target, tmp_path, vocabulary, has_tokenizer):
    folder, tokens = small_model(tmp_path / "draft", has_tokenizer, vocab_size=vocabulary), np.arange(5)
    model, weights, is_sharded = load_pair(target, folder)[1]
    hidden, _ = model.forward(weights, tokens, tokens, whole_sequence(model.kv_layers, 5))
    assert (hidden.dtype, is_sharded) == ("float32", False)  # As the target is.
    expected = reference_logprobs(folder, tokens, logits=True)
    np.testing.assert_allclose(model.logits(weights, hidden), expected, atol=1e-4)


@pytest.mark.parametrize(("vocabulary", "has_tokenizer"), [(200, True), (200, False), (4096, False)])
def test_another_vocabulary_is_refused(assert_refused, target, tmp_path, vocabulary, has_tokenizer):
    draft = small_model(tmp_path / "draft", has_tokenizer, vocab_size=vocabulary)
    assert_refused(
        target, draft, f"`vocab_size` of the draft .* must be the target's 258, .* got {vocabulary}"
    )


def test_another_tokenizer_is_refused_but_for_its_added_tokens(assert_refused, target, tmp_path):
    path = small_model(tmp_path / "draft") / "tokenizer.json"
    path.write_text(path.read_text().replace("</s>", "<|end|>"))
    load_pair(target, path.parent)
    content = json.loads(path.read_text())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(content))
    assert_refused(target, path.parent, "another tokenizer .* is 'b' to the draft, and 'a' to the target")


def test_a_draft_model_is_sharded_and_quantised_as_asked(target, tmp_path):
    folder = small_model(tmp_path / "draft")
    for asked, devices in ((None, 2), (1, 1)):
        draft = load_pair(target, folder, size=2, draft_tensor_parallel_size=asked, quantization="fp8")[1]
        values = draft.weights.layers[0].down.weight.values
        assert (draft.is_sharded, len(values.devices())) == (devices == 2, devices)


class Wrapped:
    """A model of one's own, with only these of another model's optional members."""

    def __init__(self, model, *members):
        for name in ("vocab_size", "context_length", "kv_layers", "forward", "logits", *members):
            setattr(self, name, getattr(model, name))


def as_own(loaded, *members, **replaced):
    model = Wrapped(loaded.model, *members)
    vars(model).update(replaced)
    return LoadedModel(model, jax.device_get(loaded.weights), pick_devices("cpu", 1), None, frozenset())


def test_an_own_model_needs_only_the_members_that_its_draft_uses(target, tmp_path):
    eagle, eagle3 = (write_head(tmp_path / form, target, form) for form in ("eagle", "eagle3"))
    loaded, tokens = load_pair(target, eagle)[0], [5, 6, 7, 8]
    for head, members in ((eagle, ()), (eagle3, ("embed", "forward_with_streams"))):
        ours = head_logits(*load_pair(as_own(loaded, *members), head), tokens, 1)
        np.testing.assert_allclose(ours, draft_logits(head, target, tokens, 1), atol=1e-4)

    wrong = {
        "embed": lambda weights, tokens: weights.embedding,
        "forward_with_streams": lambda *_: (1, 2, []),
    }
    for member, other in (wrong, reversed(wrong)):
        with pytest.raises(
            ValueError, match=f"needs a model with the method `{member}`, and Wrapped has none"
        ):
            load_pair(as_own(loaded, other), eagle3)
        with pytest.raises(ValueError, match=rf"`{member}` must return .* of shape \[11, 96\]"):
            load_pair(as_own(loaded, other, **{member: wrong[member]}), eagle3)


def test_streams_are_refused_for_a_layer_that_is_not_there(target):
    llm, tokens = LLM(target), np.arange(3)
    for layer in (-1, 3):
        with pytest.raises(ValueError, match="must be from 0 to 2"):
            llm.model.forward_with_streams(llm.weights, tokens, tokens, None, (layer,))
