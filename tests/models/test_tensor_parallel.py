import json
import os
import socket
import subprocess
import sys

import jax
import pytest

from infiniops_jax.llama import LLM, Result
from support.checkpoints import QWEN3, write_checkpoint
from support.hlo import collectives, makers_of
from support.results import assert_same_tokens, mixed_job

pytestmark = pytest.mark.providers("cpu")

# At size 4, two devices hold each KV head, and the MLP is padded.
MODEL = QWEN3 | {"num_attention_heads": 8, "intermediate_size": 150, "num_hidden_layers": 3}
BIASED_LLAMA = {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 3}
OPTIONS = {"max_new_tokens": 12, "ignore_eos": True}


@pytest.mark.parametrize(("model", "size"), [(MODEL, 2), (MODEL, 4), (BIASED_LLAMA, 3)])
def test_several_devices_give_the_tokens_of_one(implementation, tmp_path, rng, model, size):
    folder, prompts = write_checkpoint(tmp_path, "float32", **model), mixed_job(rng, 4, longest=90)
    llm = LLM(folder, implementation=implementation, tensor_parallel_size=size)
    results = llm.generate(prompts, **OPTIONS)
    assert_same_tokens(
        folder, prompts, results, LLM(folder, implementation="cpu").generate(prompts, **OPTIONS)
    )

    shards = llm._runner.state.caches[0][0].addressable_shards
    assert [shard.data.shape[2] for shard in shards] == [1] * size
    assert len(llm._runner.compiled) >= 2
    for step in llm._runner.compiled.values():
        assert [kind for kind, _ in collectives(step)] == ["all-reduce"] * 2 * len(llm.model.kv_layers)
        assert not makers_of(step, [shards[0].data.shape])


@pytest.mark.parametrize(
    ("size", "text"), [(4, r"`tensor_parallel_size`.* one of 1, 2, 6, got 4"), (0, "1 or more, got 0")]
)
def test_a_size_that_does_not_divide_the_heads_is_refused(implementation, checkpoint, size, text):
    with pytest.raises(ValueError, match=text):
        LLM(checkpoint, implementation=implementation, tensor_parallel_size=size)


def test_several_devices_score_and_penalise_as_one_does(implementation, tmp_path, rng):
    folder, prompts = write_checkpoint(tmp_path, "float32", **MODEL), mixed_job(rng, 2, longest=30)
    options = OPTIONS | {"prompt_logprobs": True, "top_logprobs": 2, "repetition_penalty": 1.5}
    one, two = (
        LLM(folder, implementation=implementation, tensor_parallel_size=size).generate(prompts, **options)
        for size in (1, 2)
    )
    for ours, theirs in zip(two, one, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert ours.prompt_logprobs == pytest.approx(theirs.prompt_logprobs, abs=1e-4)
        assert ours.top_logprobs[-1] == pytest.approx(theirs.top_logprobs[-1], abs=1e-4)


def test_too_few_devices_are_refused(implementation, tmp_path):
    with pytest.raises(
        ValueError, match=rf"at most {jax.device_count('cpu')}, .* got 8.*JAX_NUM_CPU_DEVICES"
    ):
        LLM(write_checkpoint(tmp_path, **MODEL), implementation=implementation, tensor_parallel_size=8)


PROCESS = """
import functools, json, sys, jax
from jaxlib import _jax
# Gloo would listen on the address of the host's name.
_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
port, rank, folder, prompts = sys.argv[1:]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
from infiniops_jax.llama import LLM
from infiniops_jax.engine import kv_cache
kv_cache.host_bytes_available = lambda: 2**20 * (1 + 5 * int(rank))
llm = LLM(folder, tensor_parallel_size=2)
greedy = llm.generate(json.loads(prompts), max_new_tokens=12, ignore_eos=True)
sampled = llm.generate([[1, 2]], max_new_tokens=12, temperature=1)[0].token_ids
try:
    llm.save_pretrained("saved")
except RuntimeError as error:
    assert "sharded over several" in str(error)
config = {"model": folder, "draft_tensor_parallel_size": 1, "adaptive": False}
drafting = LLM(folder, tensor_parallel_size=2, kv_cache_tokens=128, speculative_config=config)
(drafted,) = drafting.generate(json.loads(prompts)[:1], max_new_tokens=12, ignore_eos=True)
assert drafted.token_ids == greedy[0].token_ids and drafted.accepted_tokens == 9
print(json.dumps({"greedy": [vars(r) for r in greedy], "sampled": sampled, "pool": llm.kv_cache_tokens}))
"""


def test_two_processes_give_the_tokens_of_one_and_follow_process_0(implementation, tmp_path, rng):
    folder, prompts = write_checkpoint(tmp_path, "float32", **MODEL), mixed_job(rng, 4, longest=60)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PROCESS, str(port), str(rank), folder, json.dumps(prompts)],
            env=environment | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    try:
        first, second = (json.loads(p.communicate(timeout=150)[0].splitlines()[-1]) for p in processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second
    assert not (tmp_path / "saved").exists()
    assert first["pool"] == 672  # Half of process 0's megabyte, at 768 bytes a token, rounded down.
    results = [Result(**fields) for fields in first["greedy"]]
    assert_same_tokens(
        folder, prompts, results, LLM(folder, implementation="cpu").generate(prompts, **OPTIONS)
    )
