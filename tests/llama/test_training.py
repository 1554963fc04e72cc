"""The calls for training loops."""

import gc
import re
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from infiniops_jax.llama import LLM, PackedKV
from support.own_models import UNALIKE, Toy, assert_toy_is_greedy, toy_weights
from support.results import count_steps, counting_compiles, random_prompts

SAMPLED = {"max_new_tokens": 6, "temperature": 1, "seed": 0, "ignore_eos": True}


def live_bytes():
    gc.collect()
    return sum(array.nbytes for array in jax.live_arrays())


def test_100_donating_updates_compile_nothing_and_take_no_more_memory(checkpoint, rng):
    llm, prompts, optimizer = LLM(checkpoint), random_prompts(rng, 20, 20), optax.sgd(0.02, momentum=0.5)
    model, tokens, positions = llm.model, np.ravel(prompts), np.tile(np.arange(20), 2)

    def loss(weights):
        hidden, _ = model.forward(weights, tokens, positions, PackedKV(model, [0, 20, 40], 20))
        return optax.softmax_cross_entropy_with_integer_labels(
            model.logits(weights, hidden)[:-1], tokens[1:]
        ).mean()

    @partial(jax.jit, donate_argnums=(0, 1))
    def train(weights, state):
        value, gradient = jax.value_and_grad(loss)(weights)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, updates), state, value

    with counting_compiles() as compiles:
        before = llm.generate(prompts, **SAMPLED)
        assert len(compiles) >= 2
        weights, state, first_loss = train(llm.weights, optimizer.init(llm.weights))
        for update in range(103):
            weights, state, last_loss = train(weights, state)
            llm.update_weights(weights)
            after = llm.generate(prompts, **SAMPLED)
            if update == 2:
                compiles.clear()
                memory = live_bytes()
        assert not compiles
    assert live_bytes() <= memory
    assert last_loss < first_loss / 10
    assert after == LLM.from_model(model, weights, checkpoint).generate(prompts, **SAMPLED) != before


def test_after_the_weights_are_donated_a_call_says_to_update_them():
    llm = LLM.from_model(Toy(), jax.device_put(toy_weights(UNALIKE)))
    llm.generate([[1, 2]], max_new_tokens=3)
    old, weights = llm.weights, jax.jit(partial(jax.tree.map, jnp.negative), donate_argnums=0)(llm.weights)
    with counting_compiles() as compiles:
        with pytest.raises(RuntimeError, match=r"`weights\['embedding'\]` has been deleted.*update_weights"):
            llm.generate([[1, 2]], max_new_tokens=3)
        with pytest.raises(ValueError, match="has been deleted or donated"):
            llm.update_weights(old)
        llm.update_weights(weights)
        (result,) = llm.generate([[1, 2]], max_new_tokens=3)
    assert_toy_is_greedy(llm.model, weights, [1, 2], result)
    assert not compiles


@pytest.fixture(scope="module")
def toy():
    return LLM.from_model(Toy(), toy_weights(UNALIKE) | {"steps": np.int32(0)})


def test_new_weights_are_cast_and_no_page_of_the_old_ones_is_used(toy):
    prompt = list(range(40))
    for seed in (1, 2):
        weights = toy_weights(UNALIKE, seed=seed)
        toy.update_weights(jax.tree.map(lambda x: x.astype("float32"), weights) | {"steps": np.int64(seed)})
        assert toy.weights["embedding"].dtype == "float16"
        assert_toy_is_greedy(toy.model, weights, prompt, toy.generate([prompt], max_new_tokens=9)[0])


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (
            lambda w: w | {"embedding": w["embedding"].T},
            "`weights['embedding']` must have the shape [97, 48], got [48, 97]",
        ),
        (lambda w: w | {"steps": np.float32(1)}, "`weights['steps']` must have the dtype int32, got float32"),
        (lambda w: w | {"steps": 1}, "`weights['steps']` must be an array, got 1"),
        (lambda w: w | {"layers": w["layers"][:2]}, "The new weights lack `weights['layers'][2]['k']`"),
        (lambda w: w | {"head": w["embedding"]}, "have `weights['head']`, which the model's do not"),
        (lambda w: w | {"layers": tuple(w["layers"])}, "The new weights must have the structure"),
    ],
)
def test_weights_that_do_not_match_are_named_and_change_nothing(toy, change, text):
    before = toy.weights
    with pytest.raises(ValueError, match=re.escape(text)):
        toy.update_weights(change(jax.tree.map(np.negative, before)))
    assert jax.tree.all(jax.tree.map(lambda old, new: old is new, before, toy.weights))


@pytest.mark.providers("cpu")
def test_every_call_works_under_a_trainers_own_mesh(implementation, checkpoint, tmp_path):
    with jax.set_mesh(jax.make_mesh((4,), ("data",), devices=jax.devices("cpu"))):
        llm = LLM(checkpoint, load_format="dummy", implementation=implementation)
        before, host = llm.generate("Hi", **SAMPLED), jax.device_get(llm.weights)
        llm.update_weights(jax.device_put(jax.tree.map(np.float32, host), jax.devices("cpu")[5]))
        llm.save_pretrained(tmp_path / "saved")
        assert LLM(tmp_path / "saved", implementation=implementation).generate("Hi", **SAMPLED) == before


def test_only_an_open_request_holds_up_an_update(checkpoint):
    llm, endless = LLM(checkpoint), {"ignore_eos": True, "temperature": 9}
    llm._thread.in_lockstep = True  # So that no request ends behind the test's back.

    def assert_open(is_open):
        assert llm.reset_prefix_cache() is not is_open
        for call in (partial(llm.update_weights, llm.weights), llm.sleep):
            if is_open:
                with pytest.raises(RuntimeError, match="needs all requests to have ended, and 1 is open"):
                    call()
            else:
                call()

    stream = llm.stream("Hi", max_new_tokens=30, **endless)
    next(stream)
    llm.generate("Hi", max_new_tokens=40, **endless)
    assert_open(True)  # Though the engine has computed all of it by now.
    stream.close()
    assert_open(False)

    stream = llm.stream("Hi", **endless)
    next(stream)
    del stream
    assert_open(False)

    handle = llm.submit("Hi", **endless)
    assert_open(True)
    del handle
    assert_open(False)

    kept = llm.submit("Hi", max_new_tokens=2), llm.as_completed(["Hi"], max_new_tokens=2)
    kept[0].result(), next(kept[1])
    assert_open(False)


def test_after_a_reset_a_prompt_is_computed_whole(toy, monkeypatch):
    steps, prompt = count_steps(toy, monkeypatch), list(range(50, 90))
    for resets in (False, True, False):
        toy.generate([prompt], max_new_tokens=1)
        assert not resets or toy.reset_prefix_cache()
    assert [step.starts[0] for step in steps] == [0, 32, 0]


def test_sleep_frees_the_cache_and_waking_compiles_nothing(checkpoint, rng):
    llm = LLM(checkpoint, prefix_caching=False)
    llm.generate([[1]], max_new_tokens=1)
    pages = llm._runner.pool_pages
    prompts = random_prompts(rng, *[1000] * (pages * 16 // 1000 + 1))  # The pool grows for these.
    before, awake = llm.generate(prompts, **SAMPLED), live_bytes()
    llm.sleep()
    assert awake - live_bytes() >= 2 * pages * 16 * (
        2 * 2 * 2 * 16 * 2
    )  # Layers, K and V, heads, size, bytes.
    with counting_compiles() as compiles:
        assert llm.generate(prompts, **SAMPLED) == before
    assert not compiles


def test_dropping_an_llm_frees_its_arrays_and_ends_its_thread_with_no_collection(checkpoint):
    llm = LLM(checkpoint)
    llm.generate("Hi", max_new_tokens=3, stop="x")
    thread, cache = llm._thread._thread, weakref.ref(llm._runner.state.caches[0][0])
    weight = weakref.ref(jax.tree.leaves(llm.weights)[0])
    gc.disable()
    try:
        del llm
        thread.join(30)
        assert (thread.is_alive(), cache(), weight()) == (False, None, None)
    finally:
        gc.enable()
