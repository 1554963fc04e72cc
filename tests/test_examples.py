import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from infiniops_jax.llama import LLM
from support import grpo_example
from support.checkpoints import edit_json, write_checkpoint
from support.results import counting_compiles

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_kv_cache_step(capsys):
    runpy.run_path(str(EXAMPLES / "kv_cache_step.py"))
    assert capsys.readouterr().out == "output: (2, 1, 8, 64)\nchanged in place: True\n"


def test_tree_verify_gives_the_tokens_and_the_cache_of_plain_decoding():
    example = runpy.run_path(str(EXAMPLES / "tree_verify.py"))
    tokens, passes, caches = example["generate"](first_token=1, count=30)

    embedding, projection, head = (np.asarray(example[name], float) for name in ("EMBEDDING", "QKV", "HEAD"))
    expected, keys, values = [1], [], []
    for position in range(len(tokens) - 1):
        q, k, v = (embedding[expected[-1]] @ projection).reshape(3, 2, 16)
        turn = np.exp(1j * position * 0.5 ** np.arange(8))
        q, k = ((x[:, :8] + 1j * x[:, 8:]) * turn for x in (q, k))
        keys, values = [*keys, k], [*values, v]
        weights = np.exp((q * np.conj(keys)).real.sum(-1, keepdims=True) / 4)
        mixed = (weights * values).sum(0) / weights.sum(0)
        expected.append((mixed.ravel() @ head).argmax())
    assert tokens == expected
    assert len(set(tokens)) > 2
    assert passes < 0.7 * len(tokens)
    for cache, rows in zip(caches, (np.dstack([np.real(keys), np.imag(keys)]), values), strict=True):
        stored = np.asarray(cache[...])[np.asarray(example["BLOCK_TABLE"][0])].reshape(-1, 2, 16)
        np.testing.assert_allclose(stored[: len(rows)], rows, rtol=2**-11, atol=1e-5)  # Rounded to float16.


def test_llama_decode_gives_the_text_that_llm_gives(capsys, monkeypatch, checkpoint):
    monkeypatch.setattr(sys, "argv", ["llama_decode.py", "Hello", str(checkpoint)])
    runpy.run_path(str(EXAMPLES / "llama_decode.py"))
    (result,) = LLM(checkpoint).generate("Hello", max_new_tokens=24, ignore_eos=True)
    assert capsys.readouterr().out == f"Hello{result.text}\n"


def test_tensor_parallel_gives_the_text_of_one_device(capsys, monkeypatch, tmp_path):
    folder = write_checkpoint(tmp_path, "float32")
    monkeypatch.setattr(sys, "argv", ["tensor_parallel.py", "--size", "2", "--model", str(folder)])
    with jax.default_device(jax.devices("cpu")[0]):
        runpy.run_path(str(EXAMPLES / "tensor_parallel.py"))
        results = LLM(folder).generate(["The capital of France is", "Water boils at"], max_new_tokens=16)
    assert capsys.readouterr().out == "".join(f"{result.text}\n" for result in results)


def test_the_fused_decoder_is_one_run_and_gives_the_plain_one_s_tokens():
    done = subprocess.run(
        [sys.executable, EXAMPLES / "fused_decoder.py"], capture_output=True, text=True, check=True
    )
    plain, fused = re.findall(r"\[.*\]", done.stdout)
    assert plain == fused
    assert len(set(plain.split())) > 4
    assert re.findall(r"fuse: a run .* ends at (.*)", done.stderr) == ["`return`"]


def gpt2_logits(tensors, tokens, heads):
    def norm(x, name):
        scaled = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return scaled * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def linear(x, name):
        return x @ tensors[f"h.0.{name}.weight"] + tensors[f"h.0.{name}.bias"]

    x = tensors["wte.weight"][tokens].astype(float) + tensors["wpe.weight"][: len(tokens)]
    q, k, v = linear(norm(x, "h.0.ln_1"), "attn.c_attn").reshape(len(x), 3, heads, -1).transpose(1, 2, 0, 3)
    scores = np.tril(np.exp(q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5))
    x += linear((scores / scores.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape), "attn.c_proj")
    h = linear(norm(x, "h.0.ln_2"), "mlp.c_fc")
    x += linear(h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))), "mlp.c_proj")
    return norm(x, "ln_f")[-1] @ tensors["wte.weight"].T


def test_own_model_serves_gpt2_in_under_100_lines(capsys, monkeypatch, checkpoint, rng):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    shapes = {"wte.weight": (258, 64), "wpe.weight": (32, 64)}
    widths = {
        "attn.c_attn": (64, 192),
        "attn.c_proj": (64, 64),
        "mlp.c_fc": (64, 256),
        "mlp.c_proj": (256, 64),
    }
    for name, shape in {f"h.0.{name}": shape for name, shape in widths.items()}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[1:]}
    shapes |= {
        f"{name}.{kind}": (64,) for name in ("h.0.ln_1", "h.0.ln_2", "ln_f") for kind in ("weight", "bias")
    }
    tensors = {
        name: (rng.normal(size=shape) / len(shape) ** 3).astype("float32") for name, shape in shapes.items()
    }
    tensors["wpe.weight"] *= 30  # Or one token would repeat.
    tensors["wte.weight"][94:] = 0  # So that the text is ASCII, in which any wrong token shows.
    save_file(tensors, checkpoint / "model.safetensors")
    config = {
        "n_embd": 64,
        "n_head": 2,
        "n_layer": 1,
        "n_positions": 32,
        "vocab_size": 258,
        "eos_token_id": 256,
    }
    (checkpoint / "config.json").write_text(json.dumps(config))

    monkeypatch.setattr(sys, "argv", ["own_model.py", "Hi", str(checkpoint)])
    with jax.default_matmul_precision("highest"):
        runpy.run_path(str(EXAMPLES / "own_model.py"))
    tokens = [257, *(ord(letter) - ord("!") for letter in "Hi")]
    for _ in range(24):
        tokens.append(gpt2_logits(tensors, tokens, heads=2).argmax())
    assert capsys.readouterr().out == "".join(chr(token + ord("!")) for token in tokens[1:]) + "\n"
    assert len(set(tokens)) > 6
    assert len((EXAMPLES / "own_model.py").read_text().splitlines()) < 100


@pytest.fixture
def ends_early(tmp_path):
    """A model whose answers differ in length, with defaults for sampling that a trainer must turn off."""
    folder = write_checkpoint(tmp_path, "float32")
    defaults = {"do_sample": True, "top_k": 50, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2}
    edit_json(folder / "generation_config.json", eos_token_id=list(range(128, 160)), **defaults)
    return folder


@pytest.mark.providers("cpu")  # A GPU has no kernels for attention in float32.
def test_grpo_trains_on_the_logprobs_that_it_sampled(implementation, ends_early):
    answers = grpo_example.assert_sampler_and_trainer_agree(ends_early)
    assert {answer.finish_reason for answer in answers} == {"stop", "length"}


def test_grpo_follows_each_groups_advantages_until_the_ratio_is_clipped():
    example = grpo_example.load()
    advantages = example.group_advantages(np.float32([1, 3] * 4 + [7] * 8))
    np.testing.assert_allclose(advantages, [-1, 1] * 4 + [0] * 8, atol=1e-5)

    ratios, mask = np.float32([[0.7, 1.1, 1.3, 1]] * 2), np.float32([[1, 1, 1, 0], [1, 1, 1, 1]])
    batch = example.Batch(*[None] * 4, sampled_logprobs=np.full((2, 4), -2.0), mask=mask)
    slopes = jax.grad(example.clipped_loss)(np.log(ratios) - 2, batch, np.float32([1, -1]))
    expected = [np.array([-0.7, -1.1, 0, 0]) / 6, np.array([0, 1.1, 1.3, 1]) / 8]
    np.testing.assert_allclose(slopes, expected, rtol=1e-5)


def test_grpo_raises_the_reward_and_compiles_its_update_once(capsys, monkeypatch, ends_early):
    flags = "--model", ends_early, "--steps", 24, "--learning-rate", 3e-3
    with counting_compiles() as compiles:
        rewards = grpo_example.printed_rewards(capsys, monkeypatch, *flags)
    assert len(rewards) == 24
    # A token is at most one character, so no reward is above -9.
    assert rewards[0] < -16
    assert np.mean(rewards[-4:]) > -13
    assert [each["fun_name"] for each in compiles].count("jit(update)") == 1
