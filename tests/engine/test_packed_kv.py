"""Which attention `PackedKV` trains through. `test_own_models.py` checks its values in float32."""

import re

import jax
import numpy as np
import pytest

from infiniops_jax.llama import LLM, PackedKV
from support.checkpoints import QWEN3, write_checkpoint
from support.own_models import ALIKE, ScannedToy, Toy, stacked, toy_logprobs, toy_weights

LENGTHS, PADDING = (70, 1, 140), 13
BOUNDS = np.cumsum([0, *LENGTHS])
TOKENS = np.random.default_rng(0).integers(97, size=BOUNDS[-1] + PADDING)
POSITIONS = np.concatenate([*map(np.arange, LENGTHS), [0] * PADDING])


def loss_of(model, **options):
    def loss(weights):
        hidden, _ = model.forward(weights, TOKENS, POSITIONS, PackedKV(model, BOUNDS, 150, **options))
        logits = model.logits(weights, hidden[:-PADDING]).astype("float32")
        return -jax.nn.log_softmax(logits)[:, 0].mean()

    return loss


@pytest.mark.providers("cpu", "cuda")
@pytest.mark.parametrize("options", [{}, {"deterministic": True}])
def test_the_gradient_runs_each_kernel_once_with_the_options(implementation, options):
    gradient = jax.jit(jax.grad(loss_of(ScannedToy(ALIKE), **options)))  # A scan passes `kv` as a pytree.
    text = gradient.lower(stacked(toy_weights(ALIKE))).as_text()
    forward, backward = re.findall(rf"@infiniops_{implementation}_(flash_attn.*)", text)
    assert forward.startswith("flash_attn_varlen_func")
    assert backward.startswith("flash_attn_backward")
    assert ("deterministic = true" in backward) == bool(options)


@pytest.mark.providers("cpu", "cuda")
def test_a_16_bit_models_gradient_is_as_exact_as_with_xla(implementation, tmp_path):
    windows = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
    folder = write_checkpoint(tmp_path, "float32", **QWEN3, **windows)

    def gradient(provider, dtype, **options):
        with jax.default_device(jax.devices(provider)[0]):
            llm = LLM(folder, dtype="bfloat16", implementation=provider)
            weights = jax.tree.map(lambda weight: weight.astype(dtype), llm.weights)
            leaves = jax.tree.leaves(jax.jit(jax.grad(loss_of(llm.model, **options)))(weights))
        return [np.asarray(leaf, np.float32) for leaf in leaves]

    ours = gradient(implementation, "bfloat16")
    # On the CPU, since a GPU takes a minute to tune these programs' dots.
    xlas, exact = (gradient("cpu", dtype, implementation="xla") for dtype in ("bfloat16", "float32"))
    for our, xla, expected in zip(ours, xlas, exact, strict=True):
        assert np.linalg.norm(our - expected) <= 2 * np.linalg.norm(xla - expected)


@pytest.mark.providers("cpu")
def test_each_device_takes_the_gradient_of_its_own_heads(implementation, tmp_path):
    llm = LLM(write_checkpoint(tmp_path), tensor_parallel_size=2, implementation=implementation)
    compiled = jax.jit(jax.grad(loss_of(llm.model))).lower(llm.weights).compile()
    results = re.findall(r"= (.*) custom-call.*infiniops_cpu_flash_attn_backward", compiled.as_text())
    heads = [re.findall(r",(\d+),16\]", each) for each in results]
    assert heads == [["3", "1", "1"]] * 2  # `dq`, `dk` and `dv` in each layer, of 6 heads and 2 KV heads.


@pytest.mark.providers("cpu")
def test_forward_mode_and_the_second_order_need_xla(implementation):
    model = Toy(ALIKE[:1])
    weights, direction = (toy_weights(model.kv_layers, "float32", seed) for seed in (0, 1))

    def moved(step):
        return jax.tree.map(lambda w, d: w + step * d, weights, direction)

    def derivatives(**options):
        value_and_slope = jax.value_and_grad(lambda step: loss_of(model, **options)(moved(step)))
        return jax.jit(lambda: jax.jvp(value_and_slope, [0.0], [1.0])[1])()

    def plain_loss(step):
        sequences = np.split(TOKENS, BOUNDS[1:])[:-1]
        return -np.concatenate([toy_logprobs(model, moved(step), each)[:, 0] for each in sequences]).mean()

    below, at, above = map(plain_loss, np.array([-1e-4, 0, 1e-4]))
    expected = (above - below) / 2e-4, (above - 2 * at + below) / 1e-8
    np.testing.assert_allclose(derivatives(implementation="xla"), expected, rtol=1e-4)
    with pytest.raises(ValueError, match='implementation="xla"'):
        derivatives()
