"""`LLM.from_model` and `PackedKV`, on models that are no built-in family."""

import re
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from infiniops_jax.engine.kv_cache import grown_through_host
from infiniops_jax.llama import LLM, KVLayer, PackedKV
from support.hlo import makers_of
from support.own_models import (
    ALIKE,
    UNALIKE,
    VOCABULARY,
    ScannedToy,
    Toy,
    assert_toy_is_greedy,
    stacked,
    toy_logprobs,
    toy_weights,
)


def prompts_of(rng, *lengths):
    return [rng.integers(VOCABULARY, size=length).tolist() for length in lengths]


def assert_serves(llm, weights, prompts, new_tokens=12):
    for prompt, result in zip(prompts, llm.generate(prompts, max_new_tokens=new_tokens), strict=True):
        assert (len(result.token_ids), result.text) == (new_tokens, None)
        assert_toy_is_greedy(llm.model, weights, prompt, result)


@pytest.mark.parametrize("options", [{}, {"softmax_scale": 0.3, "softcap": 1.5}], ids=["plain", "capped"])
def test_layers_may_differ_in_heads_size_and_window(implementation, rng, options):
    weights = toy_weights(UNALIKE)
    llm = LLM.from_model(Toy(**options), weights, implementation=implementation)
    assert_serves(llm, weights, prompts_of(rng, 1, 40, 9))
    assert [keys.shape[2:] for keys, _ in llm._runner.state.caches] == [(1, 64), (2, 16), (4, 32)]


@pytest.mark.providers("cpu", "cuda")
def test_a_model_that_scans_over_stacked_layers_copies_no_cache(implementation, rng):
    weights = toy_weights(ALIKE)
    llm = LLM.from_model(
        ScannedToy(ALIKE), stacked(weights), kv_cache_tokens=2**17 + 16, implementation=implementation
    )
    assert_serves(llm, weights, prompts_of(rng, 20, 3))
    (stacks,) = llm._runner.state.caches
    addresses = [stack.unsafe_buffer_pointer() for stack in stacks]
    assert len(llm._runner.compiled) == 2
    for step in llm._runner.compiled.values():
        assert " while(" in step.as_text()
        assert not makers_of(step, [stacks[0].shape, stacks[0].shape[1:]])
        assert step.memory_analysis().alias_size_in_bytes >= sum(stack.nbytes for stack in stacks)
        assert step.memory_analysis().temp_size_in_bytes < stacks[0].nbytes / len(ALIKE)
    assert_serves(llm, weights, prompts_of(rng, 5, 9))
    assert [stack.unsafe_buffer_pointer() for stack in llm._runner.state.caches[0]] == addresses


@pytest.mark.providers("cpu", "cuda")
def test_a_scanned_model_may_give_the_scales_of_an_fp8_cache(implementation):
    class Scaled(ScannedToy):
        def kv_scales(self, weights):
            return weights["scales"]

    def caches_of(weights):
        llm = LLM.from_model(Scaled(ALIKE), weights, kv_cache_dtype="fp8", implementation=implementation)
        llm.generate([[5, 6, 7]], max_new_tokens=2)
        return llm._runner.state.caches[0]

    weights, scales = stacked(toy_weights(ALIKE)), np.ones((3, 2, 1), np.float32)
    scales[1, 0] = 2**-20  # So that layer 1's keys saturate.
    keys, values = (
        abs(np.float32(each)).max((1, 2, 3, 4)) for each in caches_of(weights | {"scales": scales})
    )
    assert ((keys == 448).tolist(), values.max() < 448) == ([False, True, False], True)
    with pytest.raises(ValueError, match=r"`kv_scales` must give \[3, 2, 1\] or \[3, 2, 2\] .* got \[3, 2\]"):
        caches_of(weights | {"scales": scales[..., 0]})


@pytest.mark.providers("cpu", "cuda")
def test_a_stacked_cache_grows_in_the_middle_of_a_call_and_changes_no_bit(implementation, rng):
    weights = toy_weights(ALIKE)
    llm = LLM.from_model(
        ScannedToy(ALIKE), stacked(weights), prefix_caching=False, implementation=implementation
    )
    llm.generate([[1]], max_new_tokens=1)
    pages = llm._runner.pool_pages
    prompts = prompts_of(rng, *[3] * (pages * 16 // 600))
    first = llm.generate(prompts, max_new_tokens=720)
    assert llm._runner.pool_pages == llm._limits.pool_growth * pages
    assert_toy_is_greedy(llm.model, weights, prompts[0], first[0])
    assert llm.generate(prompts, max_new_tokens=720) == first


def test_a_stack_that_grows_through_the_host_keeps_its_values_and_shards(rng):
    sharding = NamedSharding(
        Mesh(jax.devices("cpu")[:2], ["model"]), PartitionSpec(None, None, None, "model")
    )
    values = rng.normal(size=(2, 3, 5, 16, 4, 8)).astype(jnp.bfloat16)
    stacks = tuple(jax.device_put(each, sharding) for each in values)
    grown = grown_through_host(stacks, 9)
    np.testing.assert_array_equal(grown, np.pad(values, [(0, 0), (0, 0), (0, 4), (0, 0), (0, 0), (0, 0)]))
    assert [(new.sharding, old.is_deleted()) for new, old in zip(grown, stacks, strict=True)] == [
        (sharding, True)
    ] * 2


@pytest.mark.providers("cpu")
def test_a_model_with_shard_runs_on_two_devices(implementation, rng):
    weights = toy_weights(ALIKE)
    with jax.set_mesh(Mesh(jax.devices("cpu")[:4], ["data"])):  # A trainer's own.
        llm = LLM.from_model(ScannedToy(ALIKE), stacked(weights), tensor_parallel_size=2)
    assert_serves(llm, weights, prompts_of(rng, 20, 3))
    assert llm._runner.state.caches[0][0].addressable_shards[0].data.shape[-2:] == (1, 32)
    jax.jit(jnp.negative, donate_argnums=0)(llm.weights["layers"]["q"])
    with pytest.raises(RuntimeError, match="update_weights"):
        llm.generate([[1]], max_new_tokens=1)
    llm.update_weights(stacked(weights := toy_weights(ALIKE, seed=1)))
    assert_serves(llm, weights, prompts_of(rng, 20, 3))
    with pytest.raises(
        ValueError, match="`tensor_parallel_size=2` needs a model with a `shard` method, and Toy"
    ):
        LLM.from_model(Toy(), weights, tensor_parallel_size=2)


@pytest.mark.providers("cpu")
def test_it_runs_where_its_weights_are_and_shares_their_buffers(implementation):
    weights = jax.device_put(toy_weights(UNALIKE), device := jax.devices("cpu")[3])
    extras = {"key": jax.device_put(jax.random.key(0), device), "activation": jnp.tanh, "rate": 0.5}
    llm = LLM.from_model(Toy(), weights | extras)
    assert_serves(llm, weights, [[1, 2, 3]])
    assert llm._runner.state.caches[0][0].devices() == {device}
    assert jax.tree.all(jax.tree.map(lambda ours, theirs: ours is theirs, llm.weights, weights | extras))
    with pytest.raises(ValueError, match=r"`weights\['rate'\]` must be 0.5, got 0.25"):
        llm.update_weights(llm.weights | {"rate": 0.25})


def test_it_takes_a_tokenizer_and_end_tokens(checkpoint):
    weights = toy_weights(UNALIKE)
    llm = LLM.from_model(
        Toy(vocab_size=258), weights | {"embedding": np.resize(weights["embedding"], (258, 48))}, checkpoint
    )
    (whole,) = llm.generate("Hi", max_new_tokens=9, temperature=1, seed=0)
    assert whole.text == llm.tokenizer.decode(whole.token_ids) != ""
    ending = LLM.from_model(llm.model, llm.weights, llm.tokenizer, eos_token_ids=[end := whole.token_ids[4]])
    (result,) = ending.generate("Hi", temperature=1, seed=0)
    assert (result.token_ids, result.finish_reason) == (
        whole.token_ids[: whole.token_ids.index(end) + 1],
        "stop",
    )


def attending(*layers, drops_kv=False, dtype="float16"):
    def forward(weights, tokens, positions, kv):
        heads = jnp.ones((len(tokens), 2, 32), "float16")
        for layer in layers:
            _, new_kv = kv.attend(layer, heads.astype(dtype), heads, heads)
            kv = kv if drops_kv else new_kv
        return heads[:, 0], kv

    return forward


def scanning(*layers):
    def forward(weights, tokens, positions, kv):
        def body(kv, layer):
            return attending(layer)(weights, tokens, positions, kv)[::-1]

        kv, hidden = jax.lax.scan(body, kv, np.array(layers))
        return hidden[0], kv

    return forward


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"forward": attending(0, 2)}, "attended 0 times for layer 1"),
        ({"forward": attending(0, 1, 1, 2)}, "attended 2 times for layer 1"),
        ({"forward": attending(0, 1, 2, drops_kv=True)}, "pass on the `kv` that each call returns"),
        ({"forward": scanning(0, 1)}, "attended 0 times for layer 2"),
        ({"forward": scanning(0, 0, 1, 2)}, "attended 2 times for layer 0"),
        ({"forward": attending(0, 1, -1)}, "Layer -1 is not in the model's `kv_layers`, which has 3"),
        ({"forward": attending(0, 1.0)}, "`layer` must be an int or a traced integer scalar, got 1.0"),
        ({"forward": attending(0, dtype="float32")}, "Layer 0: `q`, `k` and `v` must have the same dtype"),
        ({"forward": lambda _, tokens, *__: tokens}, "`forward` must return `(hidden, kv)`"),
        ({"kv_layers": [*ALIKE[:2], KVLayer(1, 32)]}, "Layer 2: for 11 tokens and KVLayer(kv_heads=1,"),
        ({"kv_layers": [*ALIKE[:2], KVLayer(2, 8)]}, "`k` must be [11, 2, 8], got [11, 2, 32]"),
        (
            {"kv_layers": [*ALIKE[:2], KVLayer(2, 32, 9)], "forward": scanning(0, 1, 2)},
            "and layer 2 is KVLayer(kv_heads=2, head_size=32, window=9)",
        ),
        ({"kv_layers": [(2, 32)]}, "`kv_layers` must be a list of one KVLayer or more, got [(2, 32)]"),
        ({"vocab_size": 33}, "`logits` must return floats of shape [7, 33]"),
        ({"context_length": None}, "`context_length` must be a positive integer, got None"),
    ],
)
def test_a_model_that_breaks_the_protocol_is_told_how(changes, text):
    members = {"vocab_size": 32, "context_length": 99, "kv_layers": ALIKE, "logits": lambda _, hidden: hidden}
    with pytest.raises(ValueError, match=re.escape(text)):
        LLM.from_model(SimpleNamespace(**members | {"forward": attending(0, 1, 2)} | changes), {})


def test_other_bad_arguments_are_named():
    with pytest.raises(TypeError, match="SimpleNamespace lacks context_length, kv_layers, forward, logits"):
        LLM.from_model(SimpleNamespace(vocab_size=9), {})
    with pytest.raises(ValueError, match=r"`eos_token_ids` must be integers from 0 to 96, got \[97\]"):
        LLM.from_model(Toy(), {}, eos_token_ids=[97])
    with pytest.raises(TypeError, match="'dtype'"):
        LLM.from_model(Toy(), {}, dtype="float16")
    with pytest.raises(ValueError, match="`window` must be a positive integer, got 0"):
        KVLayer(1, 64, 0)


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("scans", [False, True])
def test_packed_sequences_give_the_plain_models_logprobs_and_gradient(implementation, rng, scans):
    model = ScannedToy(ALIKE) if scans else Toy(softmax_scale=0.3, softcap=1.5)
    weights, direction = (toy_weights(model.kv_layers, "float32", seed) for seed in (0, 1))
    as_given, sequences = stacked if scans else dict, prompts_of(rng, 9, 1, 14)
    tokens = np.concatenate([*sequences, [0] * 3])  # The last rows are padding.
    positions = np.concatenate([*(np.arange(len(each)) for each in sequences), [0] * 3])

    def loss(weights, bounds):
        hidden, _ = model.forward(weights, tokens, positions, PackedKV(model, bounds, 16))
        return jax.nn.log_softmax(model.logits(weights, hidden))[:24, 0].sum()

    def plain_loss(step):
        moved = jax.tree.map(lambda w, d: w.astype(float) + step * d.astype(float), weights, direction)
        return sum(toy_logprobs(model, moved, each)[:, 0].sum() for each in sequences)

    value, gradient = jax.jit(jax.value_and_grad(loss))(as_given(weights), np.array([0, 9, 10, 24]))
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, as_given(direction))))
    np.testing.assert_allclose(
        [value, slope], [plain_loss(0), (plain_loss(1e-6) - plain_loss(-1e-6)) / 2e-6], 1e-4
    )
    if not scans:
        with pytest.raises(ValueError, match="max_seqlen"):
            loss(weights, [0, 24])
