"""Each form of EAGLE head against its definition in NumPy, over several steps."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.checkpoints import CONFIG, write_checkpoint
from support.drafts import FORMS, LAYER_IDS, MINICPM, draft_logits, write_head
from support.loaded_drafts import head_logits, load_pair

pytestmark = pytest.mark.providers("cpu")

TOKENS, STEPS = np.random.default_rng(0).integers(256, size=12).tolist(), 3
GRANITE = {"model_type": "granite", "embedding_multiplier": 12, "residual_multiplier": 0.5}
GRANITE |= {"attention_multiplier": 0.2, "logits_scaling": 8}
SLIDING = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 4,
}
# The form, the changes to its config, and those to the target's.
VARIANTS = {
    "no bias": ("eagle", {"bias": False, "logit_scale": 0.5}, {"tie_word_embeddings": False}),
    "Qwen2": ("eagle", {"model_type": "qwen2", "qkv_bias": True, "num_hidden_layers": 2}, {}),
    "fusion bias": ("eagle_speculators", {"fusion_bias": True}, {}),
    "a target with factors": ("eagle", {}, GRANITE),
    "no depth": ("minicpm", {"mup_denominator": ..., "num_hidden_layers": 2}, MINICPM),
    "no model type": ("minicpm_cpmcu", {"model_type": None}, MINICPM),
    "default layers": ("eagle3", {}, {"num_hidden_layers": 8}),
    "unsorted layers": ("eagle3_vllm", {LAYER_IDS: [2, 0, 1], "norm_before_fc": True, "logit_scale": 2}, {}),
    "the last state": ("eagle3_vllm", {"use_aux_hidden_state": False, "draft_vocab_size": ...}, {}),
    "another width": ("eagle3_vllm", {"hidden_size": 48, "target_hidden_size": 96, "fc_norm": True}, {}),
    "biases": ("eagle3_vllm", {"attention_bias": True, "mlp_bias": True, "partial_rotary_factor": 0.5}, {}),
    "a window": ("eagle3_speculators", SLIDING | {"norm_before_residual": False}, {}),
    "the default residual": ("eagle3_speculators", {"norm_before_residual": ...}, {}),
    "Qwen3": ("eagle3_speculators", {"model_type": "qwen3", "head_dim": 32, "norm_output": True}, {}),
}


def written(tmp_path, form, changes=None, target_changes=None):
    target_changes = target_changes or (MINICPM if form.startswith("minicpm") else {})
    target = write_checkpoint(tmp_path / "target", **target_changes)
    return target, write_head(tmp_path / "head", target, form, **changes or {})


def defined_logits(target, head):
    known = len(TOKENS) - STEPS + 1
    return draft_logits(
        head, target, TOKENS[:known], STEPS, choose=lambda step, _: [*TOKENS, 0][known + step]
    )


def check(target, head, **options):
    loaded, draft = load_pair(target, head, **options)
    np.testing.assert_allclose(
        head_logits(loaded, draft, TOKENS, STEPS), defined_logits(target, head), atol=1e-4
    )
    return draft


@pytest.mark.parametrize("form", FORMS)
def test_each_form(implementation, tmp_path, form):
    check(*written(tmp_path, form), method=FORMS[form], implementation=implementation)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_option(implementation, tmp_path, variant):
    check(*written(tmp_path, *VARIANTS[variant]), implementation=implementation)


@pytest.mark.parametrize(
    ("form", "changes", "size", "asked", "is_sharded"),
    [
        ("eagle", {}, 2, None, True),
        ("minicpm", {}, 2, 1, False),
        ("eagle3", {"intermediate_size": 100, "attention_bias": True}, 6, 6, True),  # It repeats KV heads.
        ("eagle3_vllm", {"num_attention_heads": 3, "num_key_value_heads": 1}, 2, None, False),
    ],
)
def test_on_several_devices(implementation, tmp_path, form, changes, size, asked, is_sharded):
    options = {"size": size, "draft_tensor_parallel_size": asked, "implementation": implementation}
    draft = check(*written(tmp_path, form, changes), **options)
    down = draft.weights.layers[0].down.weight
    assert draft.is_sharded == is_sharded
    assert down.addressable_data(0).size * (size if is_sharded else 1) == down.size


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_quantised_head_is_the_definition_on_its_rounded_weights(implementation, tmp_path, format, size):
    target, head = written(tmp_path, "eagle3", {"head_dim": 32})
    whole = load_pair(target, head, quantization=format, implementation=implementation)[1].weights.layers[0]
    loaded, draft = load_pair(target, head, size=size, quantization=format, implementation=implementation)
    qkv, out, gate_up, down = (
        np.asarray(each.weight.dequantize("float32"))
        for each in (whole.qkv, whole.attention_out, whole.gate_up, whole.down)
    )
    names = [f"self_attn.{name}" for name in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    values = [*np.split(qkv, [192, 256]), out, *np.split(gate_up, 2), down]
    tensors = load_file(head / "model.safetensors")
    for name, rounded in zip((f"midlayer.{name}_proj.weight" for name in names), values, strict=True):
        assert 0 < np.abs(tensors[name] - rounded).max() < np.abs(rounded).max() / 6
        tensors[name] = rounded
    save_file(tensors, head / "model.safetensors")
    np.testing.assert_allclose(
        head_logits(loaded, draft, TOKENS, STEPS), defined_logits(target, head), atol=1e-4
    )


def test_a_copy_of_the_targets_table_is_not_kept(implementation, tmp_path):
    target, head = written(tmp_path, "minicpm")
    tensors = load_file(head / "model.safetensors")
    table = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    edited = table.copy()
    edited[-1, -1] += 0.01

    def kept(embedding, lm_head):
        changes = {"model.embed_tokens.weight": embedding, "lm_head.weight": lm_head}
        save_file(tensors | changes, head / "model.safetensors")
        weights = check(target, head, implementation=implementation).weights
        return weights.embedding is not None, weights.head is not None

    assert kept(table, edited) == (False, True)
    assert kept(edited, table) == (True, False)


def test_a_rounded_copy_of_the_table_is_a_copy(implementation, tmp_path):
    target, head = written(tmp_path, "eagle", {"dtype": "float16"})
    assert load_pair(target, head, implementation=implementation)[1].weights.embedding is None


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize(("form", "changes"), [("eagle", {}), ("eagle3", {LAYER_IDS: [0, 1, 2]})])
def test_a_head_runs_in_the_targets_16_bits(implementation, tmp_path, form, changes):
    target, head = written(tmp_path, form, changes | {"dtype": "float16"})
    loaded, draft = load_pair(target, head, dtype="bfloat16", implementation=implementation)
    floats = jax.tree.leaves(draft.weights._replace(target_ids=None))
    assert {leaf.dtype.name for leaf in floats} == {"bfloat16"}
    ours, expected = head_logits(loaded, draft, TOKENS, STEPS), defined_logits(target, head)
    drafted = np.isfinite(expected)
    assert np.linalg.norm(ours[drafted] - expected[drafted]) < 0.05 * np.linalg.norm(expected[drafted])


@pytest.mark.parametrize("form", FORMS)
def test_dummy_weights_need_only_the_config(implementation, tmp_path, form):
    target, head = written(tmp_path, form)
    for folder in (target, head):
        (folder / "model.safetensors").unlink()
    loaded, draft = load_pair(
        target, head, load_format="dummy", method=FORMS[form], implementation=implementation
    )
    drafted = np.isfinite(head_logits(loaded, draft, TOKENS, 1)).sum()
    assert drafted == (CONFIG["vocab_size"] * 3 // 4 if FORMS[form] == "eagle3" else CONFIG["vocab_size"])
