"""Each family against transformers: its tokens, its gradients, and what it saves."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from made_families import FAMILIES, ORIGINAL, SETTINGS, make_family, multimodal_gemma
from measures import assert_16_bit_bound, assert_same_tokens, generate, load, random_prompts
from safetensors.numpy import load_file, save_file

from infiniops_jax import fuse
from infiniops_jax.checkpoint.tensor_file import StoredTensor
from infiniops_jax.llama import LLM, PackedKV
from support.checkpoints import edit_config, edit_json

pytestmark = [pytest.mark.providers("cpu"), pytest.mark.usefixtures("implementation")]

NEW = 16
OTHER_FAMILIES = [
    name for name in FAMILIES if name not in ("llama", "qwen3")
]  # test_parity.py has those two.


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return functools.cache(lambda name: make_family(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def prompts(rng):
    return random_prompts(rng, ORIGINAL + 1, 90)


def float32_results(folder, prompts, **options):
    return generate(folder, "float32", "cpu", prompts, NEW, **options)


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("name", OTHER_FAMILIES)
def test_a_family_gives_the_same_tokens(made, prompts, name, size):
    results = float32_results(made(name), prompts, tensor_parallel_size=size)
    assert len(set(results[0].token_ids + results[1].token_ids)) > 4
    assert_same_tokens(load(made(name), "float32"), prompts, results)


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("name", OTHER_FAMILIES)
def test_a_family_keeps_the_16_bit_bound(implementation, made, rng, name):
    prompts = random_prompts(rng, ORIGINAL + 1, 40, 48, 55, 64, 70, 128, 200)
    assert_16_bit_bound(made(name), "bfloat16", implementation, prompts)


@pytest.mark.parametrize("name", ["phi3", "phi4", "minicpm"])
def test_longrope_within_the_original_context(made, rng, name):
    prompts, reference = random_prompts(rng, 3, ORIGINAL - NEW), load(made(name), "float32")
    assert_same_tokens(reference, prompts, float32_results(made(name), prompts, max_model_len=ORIGINAL))
    with pytest.raises(AssertionError):
        assert_same_tokens(
            reference, prompts, float32_results(made(name), prompts, max_model_len=ORIGINAL + 1)
        )


def test_phi_with_plain_partial_rope_in_the_spelling_of_transformers_4(made, prompts, tmp_path):
    folder = shutil.copytree(made("phi4"), tmp_path / "model")
    edit_config(folder, rope_parameters=..., rope_theta=500.0, partial_rotary_factor=0.5)
    assert_same_tokens(load(folder, "float32"), prompts, float32_results(folder, prompts))


def test_gemma_in_the_spelling_of_transformers_4(made, prompts, tmp_path):
    folder = shutil.copytree(made("gemma3"), tmp_path / "model")
    absent = dict.fromkeys(["rope_parameters", "layer_types", "_sliding_window_pattern", "head_dim"], ...)
    edit_config(
        folder, **absent, sliding_window_pattern=2, rope_scaling={"rope_type": "linear", "factor": 8.0}
    )
    assert_same_tokens(load(folder, "float32"), prompts, float32_results(folder, prompts))


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ("phi4", "minicpm")])
def test_absent_keys_have_transformers_defaults(tmp_path, name):
    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    edit_config(tmp_path, model_type=SETTINGS[name]["model_type"], num_attention_heads=32, **sizes)
    theirs, llm = transformers.AutoConfig.from_pretrained(tmp_path), LLM(tmp_path, load_format="dummy")
    ours, (layer,) = llm.model.config, llm.model.kv_layers
    assert (llm.max_model_len, ours.epsilon, ours.tied) == (
        theirs.max_position_embeddings,
        theirs.rms_norm_eps,
        theirs.tie_word_embeddings,
    )
    assert (layer.kv_heads, layer.head_size, layer.window) == (
        theirs.num_key_value_heads,
        getattr(theirs, "head_dim", 2),
        getattr(theirs, "sliding_window", None),
    )
    assert llm.model.metadata.end_tokens == {theirs.eos_token_id} - {None}


@pytest.mark.parametrize("layout", ["transformers", "the hub", "in memory"])
def test_a_multimodal_gemma_runs_and_saves_as_its_language_model(tmp_path, prompts, monkeypatch, layout):
    reference, folder = multimodal_gemma(), tmp_path / "model"
    reference.save_pretrained(folder)
    if layout != "transformers":
        tensors = {name: tensor.detach().numpy() for name, tensor in reference.named_parameters()}
        if layout == "the hub":
            moved = (
                name.replace("language_model", "language_model.model")[len("model.") :] for name in tensors
            )
            tensors = dict(zip(moved, tensors.values(), strict=True))
        save_file(tensors, folder / "model.safetensors")

    read, read_into = set(), StoredTensor.read_into
    monkeypatch.setattr(
        StoredTensor, "read_into", lambda self, *args: read.add(self.name) or read_into(self, *args)
    )
    llm = LLM(folder, implementation="cpu")
    assert read == {name for name in load_file(folder / "model.safetensors") if "language_model" in name}
    results = llm.generate(prompts, max_new_tokens=NEW, ignore_eos=True)
    assert_same_tokens(reference.eval(), prompts, results)

    llm.save_pretrained(tmp_path / "saved")
    saved = load(tmp_path / "saved", "float32")
    assert type(saved) is transformers.Gemma3ForCausalLM
    assert_same_tokens(saved, prompts, results)


def minicpm_logprobs(folder, tokens):
    """MiniCPM4 in float64, as vLLM defines it, with longrope's long factors."""
    config = json.loads((folder / "config.json").read_text())
    tensors = {name: tensor.astype("f8") for name, tensor in load_file(folder / "model.safetensors").items()}
    rope, count = config["rope_parameters"], len(tokens)
    heads, size = config["num_attention_heads"], config["hidden_size"] // config["num_attention_heads"]
    angles = np.arange(count)[:, None] / (
        rope["long_factor"] * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    )
    magnitude = np.sqrt(1 + np.log(config["max_position_embeddings"] / ORIGINAL) / np.log(ORIGINAL))
    branch_scale = config["scale_depth"] / np.sqrt(config["num_hidden_layers"])

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * tensors[f"{name}.weight"]

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T

    def rotate(x):
        z = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * magnitude * np.exp(1j * angles[:, None])
        return np.concatenate([z.real, z.imag], -1)

    x = tensors["model.embed_tokens.weight"][tokens] * config["scale_emb"]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{name}_proj").reshape(count, -1, size) for name in "qkv")
        k, v = (each.repeat(heads // each.shape[1], 1) for each in (rotate(k), v))
        weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", rotate(q), k) / np.sqrt(size)))
        h = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v).reshape(count, -1)
        x = x + branch_scale * linear(h, f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + branch_scale * linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    hidden = norm(x, "model.norm") / (config["hidden_size"] / config["dim_model_base"])
    logits = linear(hidden, "model.embed_tokens")
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def test_minicpm_against_its_definition(made, rng):
    prompts = random_prompts(rng, 3, 90)
    for prompt, result in zip(prompts, float32_results(made("minicpm"), prompts), strict=True):
        expected = minicpm_logprobs(made("minicpm"), prompt + result.token_ids[:-1])[-NEW:]
        assert result.token_ids == expected.argmax(-1).tolist()
        np.testing.assert_allclose(result.logprobs, expected.max(-1), atol=2e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_embeddings_and_the_streams_are_transformers_hidden_states(made, prompts, name):
    llm, tokens = LLM(made(name), dtype="float32", implementation="cpu"), np.array(prompts[0])
    model, layers = llm.model, (2, 0, 1)

    @jax.jit
    @fuse
    def states(weights):
        kv = PackedKV(model, np.array([0, len(tokens)]), len(tokens))
        hidden, _, streams = model.forward_with_streams(weights, tokens, np.arange(len(tokens)), kv, layers)
        return [model.embed(weights, tokens), *streams, hidden]

    reference, before_the_norm = load(made(name), "float32"), []
    reference.model.norm.register_forward_pre_hook(lambda _, inputs: before_the_norm.extend(inputs))
    with torch.no_grad():
        first, second, last = reference(torch.tensor(tokens)[None], output_hidden_states=True).hidden_states
    for ours, theirs in zip(states(llm.weights), [first, *before_the_norm, first, second, last], strict=True):
        np.testing.assert_allclose(ours, theirs[0], atol=2e-5 * theirs.abs().max().item())


@pytest.mark.parametrize(("name", "size"), [("llama", 4), ("qwen3", 2), ("gemma3", 1), ("granite", 1)])
def test_gradients_are_torchs(made, prompts, tmp_path, name, size):
    llm = LLM(made(name), dtype="float32", implementation="cpu", tensor_parallel_size=size)
    model, lengths = llm.model, [len(prompt) - 1 for prompt in prompts]
    tokens, targets = (np.concatenate([prompt[part] for prompt in prompts]) for part in np.s_[:-1, 1:])
    positions = np.concatenate([np.arange(length) for length in lengths])

    def loss(weights):
        hidden, _ = model.forward(weights, tokens, positions, PackedKV(model, np.cumsum([0, *lengths]), 90))
        return -jax.nn.log_softmax(model.logits(weights, hidden))[np.arange(len(tokens)), targets].sum()

    # Saving puts the gradients under transformers' names.
    llm.update_weights(jax.jit(jax.grad(loss))(llm.weights))
    llm.save_pretrained(tmp_path)
    ours, reference = load_file(tmp_path / "model.safetensors"), load(made(name), "float32")
    for prompt in map(torch.tensor, prompts):
        logits = reference(prompt[None]).logits[0, :-1]
        torch.nn.functional.cross_entropy(logits, prompt[1:], reduction="sum").backward()
    theirs = {key: parameter.grad.numpy() for key, parameter in reference.named_parameters()}
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        np.testing.assert_allclose(ours[key], expected, atol=2e-4 * max(abs(expected).max(), 1), err_msg=key)


@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_loads_what_was_saved_after_an_update(made, prompts, tmp_path, rng, name):
    size = 4 if name in ("llama", "phi4", "olmo2") else 1
    llm = LLM(made(name), dtype="float32", implementation="cpu", tensor_parallel_size=size)
    llm.update_weights(jax.tree.map(lambda w: np.asarray(w) + rng.normal(0, 0.02, w.shape), llm.weights))
    llm.save_pretrained(tmp_path)
    results = llm.generate(prompts, max_new_tokens=NEW, ignore_eos=True)
    assert_same_tokens(load(tmp_path, "float32"), prompts, results)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"


def test_transformers_loads_the_saved_tokenizer_among_stale_files(checkpoint, tmp_path):
    folder, chat = tmp_path / "saved", [{"role": "user", "content": "Grüße"}]
    edit_json(checkpoint / "tokenizer_config.json", bos_token="<s>", eos_token="!")
    (folder / "additional_chat_templates").mkdir(parents=True)
    for name in ("chat_template.jinja", "additional_chat_templates/rag.jinja"):
        (folder / name).write_text("stale")
    edit_json(folder / "special_tokens_map.json", bos_token="?")
    edit_json(folder / "added_tokens.json", user=258)
    llm = LLM(checkpoint)
    llm.save_pretrained(folder)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ids = theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids == llm.tokenizer.apply_chat_template(chat)
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [0, 256]
