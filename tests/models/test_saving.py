"""`save_pretrained`: what it writes, what it replaces, and what a failure leaves."""

import json
import os
import shutil
import signal
import threading
import time
import tracemalloc

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from infiniops_jax.checkpoint import transfer
from infiniops_jax.llama import LLM
from support.checkpoints import QWEN3, edit_config, edit_json, save_as_on_windows, shard, write_checkpoint

SINGLE, CHAT = "model.safetensors", [{"role": "user", "content": "Hi"}]
SAVED = {SINGLE, "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def read_json(path):
    return json.loads(path.read_text())


def assert_tensors(folder, expected):
    saved = load_file(folder / SINGLE)
    assert saved.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(saved[name], tensor, strict=True, err_msg=name)


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("changes", [QWEN3, {"mlp_bias": True}], ids=["qwen3", "llama"])
def test_the_tensors_come_back_exactly(implementation, tmp_path, monkeypatch, changes, size):
    if size > 1 and implementation != "cpu":
        pytest.skip("needs several devices")
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 5000)
    source = write_checkpoint(
        tmp_path / "source", "bfloat16", num_attention_heads=4, intermediate_size=150, **changes
    )
    expected, llm = load_file(source / SINGLE), LLM(source, tensor_parallel_size=size)
    shutil.rmtree(source)
    llm.save_pretrained(tmp_path / "new" / "folder")
    assert_tensors(tmp_path / "new" / "folder", expected)
    assert contents(tmp_path / "new" / "folder").keys() == SAVED


def test_new_weights_replace_the_checkpoint_that_they_came_from(checkpoint):
    expected = {name: -tensor.astype("bfloat16") for name, tensor in load_file(checkpoint / SINGLE).items()}
    shard(checkpoint)
    index = (checkpoint / "model.safetensors.index.json").rename(checkpoint / "own.safetensors.index.json")
    edit_config(checkpoint, transformers_weights=index.name, torch_dtype="float16", a_key_of_ones_own=[1])
    edit_json(checkpoint / "generation_config.json", eos_token_id=[9, 3], temperature=0.6)
    (checkpoint / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    kept = {"README.md", "merges.txt", "optimizer.safetensors"}
    for name in (*kept, "model-00001-of-00007.safetensors", "model.safetensors.index.json"):
        (checkpoint / name).write_text("{}")
    save_as_on_windows(checkpoint)

    llm = LLM(checkpoint, dtype="bfloat16")
    llm.update_weights(jax.tree.map(lambda array: -array, llm.weights))
    llm.save_pretrained(checkpoint)
    assert_tensors(checkpoint, expected)
    assert contents(checkpoint).keys() == SAVED | kept | {"chat_template.jinja"}
    assert read_json(checkpoint / "generation_config.json") == {"eos_token_id": [9, 3], "temperature": 0.6}
    config = read_json(checkpoint / "config.json")
    assert (config["dtype"], config["torch_dtype"], config["a_key_of_ones_own"]) == (
        "bfloat16",
        "bfloat16",
        [1],
    )
    assert (checkpoint / "chat_template.jinja").read_bytes() == b"{{ messages[0].content }}!"
    assert LLM(checkpoint).chat(CHAT, max_new_tokens=3) == llm.chat(CHAT, max_new_tokens=3)


def test_a_family_from_from_model_is_saved_with_the_tokenizer_that_it_was_given(checkpoint, tmp_path):
    other, folder = write_checkpoint(tmp_path / "other"), write_checkpoint(tmp_path / "saved")
    edit_json(other / "tokenizer_config.json", chat_template="other")
    for name in ("chat_template.jinja", "merges.txt", "special_tokens_map.json"):
        (folder / name).write_text("stale")
    loaded = LLM(checkpoint)
    untied = loaded.weights._replace(head=-loaded.weights.embedding)
    LLM.from_model(loaded.model, untied, tokenizer=other, eos_token_ids=[7]).save_pretrained(folder)

    assert contents(folder).keys() == SAVED
    assert read_json(folder / "generation_config.json") == {"eos_token_id": [7, 256]}
    assert read_json(folder / "config.json")["tie_word_embeddings"] is False
    saved = LLM(folder)
    assert saved.tokenizer.chat_template == "other"
    jax.tree.map(np.testing.assert_array_equal, saved.weights, untied)


def test_code_that_the_config_names_is_copied_and_not_run(checkpoint, tmp_path):
    edit_config(checkpoint, auto_map={"AutoConfig": "own.Config", "AutoModel": "../up.Model"})
    (checkpoint / "own.py").write_text("raise SystemExit")
    LLM(checkpoint).save_pretrained(tmp_path / "saved")
    assert contents(tmp_path / "saved").keys() == SAVED | {"own.py"}


@pytest.fixture
def earlier(checkpoint, tmp_path):
    """An `LLM`, and a folder that has another model."""
    folder = write_checkpoint(tmp_path / "earlier", **QWEN3)
    shard(folder)
    (folder / "chat_template.jinja").write_text("earlier")
    return LLM(checkpoint), folder


@pytest.mark.parametrize(
    ("module", "name", "error"),
    [(transfer, "fetch", KeyboardInterrupt), (os, "fsync", OSError), (os, "replace", OSError)],
)
def test_a_failure_at_any_step_leaves_the_earlier_checkpoint(earlier, monkeypatch, module, name, error):
    (llm, folder), function, calls = earlier, getattr(module, name), []
    before = contents(folder)

    def fail_once(*args):
        calls.append(args)
        if len(calls) == failing:
            raise error
        return function(*args)

    monkeypatch.setattr(module, name, fail_once)
    for failing in range(1, 99):
        calls.clear()
        try:
            llm.save_pretrained(folder)
        except error:
            assert contents(folder) == before, failing
        else:
            break
    assert 5 < failing < 98
    assert contents(folder).keys() == SAVED


def test_ctrl_c_while_files_move_lets_them_all_arrive(earlier, monkeypatch):
    (llm, folder), replace, moves = earlier, os.replace, []

    def interrupt_the_third(*args):
        moves.append(args)
        if len(moves) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)
        replace(*args)

    monkeypatch.setattr(os, "replace", interrupt_the_third)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.save_pretrained(folder)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert contents(folder).keys() == SAVED
    jax.tree.map(np.testing.assert_array_equal, LLM(folder).weights, llm.weights)


def test_ctrl_c_while_the_moving_thread_starts_waits_for_the_files(earlier, monkeypatch):
    (llm, folder), replace, start, moving = earlier, os.replace, threading.Thread.start, threading.Event()

    def replace_slowly(*args):
        moving.set()
        time.sleep(0.02)
        replace(*args)

    def start_and_interrupt(thread):
        start(thread)
        assert moving.wait(60)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace_slowly)
        patch.setattr(threading.Thread, "start", start_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.save_pretrained(folder)
    assert contents(folder).keys() == SAVED


def test_the_host_holds_one_array_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 2**18)
    write_checkpoint(tmp_path, "float16")
    edit_config(tmp_path, intermediate_size=16384, num_hidden_layers=4)
    llm = LLM(tmp_path, load_format="dummy")
    llm.save_pretrained(tmp_path)  # It compiles.
    tracemalloc.start()
    try:
        llm.save_pretrained(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 <= peak / llm.weights.layers[0].gate_up.weight.nbytes < 1.25


class Wrapper:
    def __init__(self, model):
        self.model = model

    def __getattr__(self, name):
        return getattr(self.model, name)


def test_what_cannot_be_saved_is_refused_before_anything_is_written(checkpoint, tmp_path):
    llm, folder = LLM(checkpoint), tmp_path / "saved"
    with pytest.raises(TypeError, match="only the built-in families, and Wrapper is none"):
        LLM.from_model(Wrapper(llm.model), llm.weights).save_pretrained(folder)
    with pytest.raises(NotADirectoryError, match=r"config.json' is a file"):
        llm.save_pretrained(checkpoint / "config.json")
    longer = llm.weights._replace(embedding=np.zeros((300, 96), "float16"), head=llm.weights.embedding)
    with pytest.raises(ValueError, match=r"`weights.embedding` must have the shape .258, 96., got .300, 96."):
        LLM.from_model(llm.model, longer).save_pretrained(folder)
    llm.weights.final_norm.delete()
    with pytest.raises(RuntimeError, match="update_weights"):
        llm.save_pretrained(folder)
    assert not folder.exists()


@pytest.mark.parametrize("name", ["vision_tower.patch.weight", "model.v_head.weight", "v_head.weight"])
@pytest.mark.parametrize("is_sharded", [False, True])
def test_it_does_not_replace_a_checkpoint_that_has_more_than_the_language_model(checkpoint, name, is_sharded):
    extras = {name: np.ones(3, "float16"), "model.rotary_emb.inv_freq": np.ones(3, "float16")}
    save_file(load_file(checkpoint / SINGLE) | extras, checkpoint / SINGLE)
    if is_sharded:
        shard(checkpoint)
    before = contents(checkpoint)
    with pytest.raises(FileExistsError, match=f"has {name}, which `save_pretrained` does not write"):
        LLM(checkpoint).save_pretrained(checkpoint)
    assert contents(checkpoint) == before
