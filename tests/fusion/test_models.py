"""A decode step's forward pass is one custom call."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from infiniops_jax.checkpoint.files import ModelFiles
from infiniops_jax.checkpoint.quantization.packing import QuantizedParameter
from infiniops_jax.engine.kv_cache import CacheLayout
from infiniops_jax.engine.operators import Operators
from infiniops_jax.engine.paged_kv import DecodeBatch, PagedKV
from infiniops_jax.engine.protocol import kv_scales_of
from infiniops_jax.llama import KVLayer
from infiniops_jax.models.families import FAMILIES, read_model
from support.checkpoints import CONFIG, edit_config, load_on
from support.hlo import runs_of
from support.quantized_checkpoints import compressed_fp8, gptq, w4a16

PAGES, PAGE_SIZE = 6, 16
NEEDS_CUDA = pytest.mark.skipif(providers.CUDA.module is None, reason="needs the CUDA module")
PLATFORMS = ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)]
# No factor is 1, so that each takes an operation.
SETTINGS = {
    "granite": {"embedding_multiplier": 12, "residual_multiplier": 0.22, "logits_scaling": 8},
    "minicpm": {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 64},
}


def decode_step(model):
    """The model as the engine's greedy step runs it."""
    layers = tuple(model.kv_layers)
    layout = CacheLayout(layers, (np.dtype("bfloat16"),) * len(layers), is_stacked=False)

    def step(weights, batch, caches):
        kv = PagedKV(caches, batch, layout, Operators(None), kv_scales_of(model, weights))
        hidden, kv = model.forward(weights, batch.tokens, batch.positions, kv)
        logits = model.logits(weights, hidden).astype(jnp.float32)
        return logits, ops.argmax(logits, -1), kv.caches

    return step


def step_inputs(model, rows, normal):
    lengths, table = np.int32([20, 0, 9][:rows]), np.arange(PAGES, dtype=np.int32).reshape(-1, 2)[:rows]
    shapes = [(PAGES, PAGE_SIZE, layer.kv_heads, layer.head_size) for layer in model.kv_layers]
    caches = [(normal("bfloat16", *shape), normal("bfloat16", *shape)) for shape in shapes]
    return DecodeBatch(lengths + 5, lengths, lengths, table), caches


def only_run(platform, model, *arguments):
    """The operators of the step's one custom call."""
    lowered = jax.jit(ops.fuse(decode_step(model))).trace(*arguments).lower(lowering_platforms=(platform,))
    assert lowered.as_text().count("custom_call @infiniops_") == 1
    assert "dot_general" not in lowered.as_text()
    (run,) = runs_of(lowered)
    return [step.operator for step in run]


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_family(tmp_path, normal, model_type, rows, platform):
    sizes = {"head_dim": 64, "sliding_window": 9, "model_type": model_type}
    edit_config(tmp_path, **CONFIG | sizes | SETTINGS.get(model_type, {}))
    model = read_model(ModelFiles(tmp_path))
    weights = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, "bfloat16"), model.parameters(1))
    run = only_run(platform, model, weights, *step_inputs(model, rows, normal))
    assert (run[0], run.count("flash_attn_with_kvcache"), run[-1]) == ("embedding", 2, "argmax")


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    ("form", "rows"), [(w4a16(), 3), (compressed_fp8("channel", "dynamic"), 3), (gptq(desc_act=True), 1)]
)
def test_a_quantised_model_with_a_scaled_fp8_cache(tmp_path, monkeypatch, normal, form, rows, platform):
    edit_config(tmp_path, **CONFIG | {"head_dim": 64, "intermediate_size": 160}, quantization_config=form[0])

    def zeros(parameter, devices, _):
        return [jax.device_put(jax.tree.map(jnp.zeros_like, parameter.shard), devices[0])]

    monkeypatch.setattr(QuantizedParameter, "build", zeros)
    model = replace(read_model(ModelFiles(tmp_path)), cache_scales=(((0.5,), (2.0,)),) * 2)
    batch, caches = step_inputs(model, rows, normal)
    caches = jax.tree.map(lambda cache: cache.astype(jnp.float8_e4m3fn), caches)
    weights = load_on(tmp_path, dummy=True)
    assert only_run(platform, model, weights, batch, caches).count("quantized_gemm") == 8


class NaturalGemma:
    """Gemma 3's diagram and Gemma 2's soft cap, with `jnp` wherever that is the obvious way."""

    hidden, heads, head_size, mlp, vocabulary = 64, 4, 32, 96, 200
    kv_layers = (KVLayer(2, head_size, window=8), KVLayer(2, head_size))

    def draw_weights(self, normal):
        def draw(*shape):
            return (normal("float32", *shape) / shape[-1] ** 0.5).astype("bfloat16")

        width, size = self.hidden, self.head_size
        shapes = dict.fromkeys(["norm1", "norm2", "norm3", "norm4"], (width,))
        shapes |= {"q_norm": (size,), "k_norm": (size,), "q": (self.heads * size, width)}
        shapes |= {"k": (2 * size, width), "v": (2 * size, width), "out": (width, self.heads * size)}
        shapes |= {"gate": (self.mlp, width), "up": (self.mlp, width), "down": (width, self.mlp)}
        layers = [{name: draw(*shape) for name, shape in shapes.items()} for _ in self.kv_layers]
        return {"embedding": draw(self.vocabulary, width), "layers": layers, "norm": draw(width)}

    def norm(self, x, weight):
        return (ops.rms_norm(x.astype(jnp.float32), None) * (1 + weight.astype(jnp.float32))).astype(x.dtype)

    def forward(self, weights, tokens, positions, kv):
        def linear(x, name):
            return ops.gemm(x, layer[name], trans_b=True)

        rows = len(tokens)
        x = ops.embedding(tokens, weights["embedding"]) * self.hidden**0.5
        for index, layer in enumerate(weights["layers"]):
            h = self.norm(x, layer["norm1"])
            q, k, v = (linear(h, name).reshape(rows, -1, self.head_size) for name in "qkv")
            q, k = self.norm(q, layer["q_norm"]), self.norm(k, layer["k_norm"])
            angles = positions[:, None] * 1e4 ** -jnp.linspace(0, 1, self.head_size // 2, endpoint=False)
            table = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1)
            q, k = ops.rotary_embedding(jnp.arange(rows), q, k, self.head_size, table, is_neox=True)
            h, kv = kv.attend(index, q * self.head_size**-0.5, k, v, softmax_scale=1.0)
            x = x + self.norm(linear(h.reshape(rows, -1), "out"), layer["norm2"])

            h = self.norm(x, layer["norm3"])
            h = jax.nn.gelu(linear(h, "gate")) * linear(h, "up")
            x = x + self.norm(linear(h, "down"), layer["norm4"])
        return self.norm(x, weights["norm"]), kv

    def logits(self, weights, hidden):
        logits = ops.gemm(hidden, weights["embedding"], trans_b=True, preferred_element_type=jnp.float32)
        return 30 * jnp.tanh(logits / 30)


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_model_with_jnp_between_its_operators(normal, platform):
    model = NaturalGemma()
    run = only_run(platform, model, model.draw_weights(normal), *step_inputs(model, 3, normal))
    # One on each side of every norm, less those that two norms share, the gates and the soft cap.
    norms, layers = run.count("rms_norm"), len(model.kv_layers)
    assert run.count("elementwise") == 2 * norms - 2 * layers + 2 * layers + 1


@pytest.mark.providers("cpu", "cuda")
def test_that_model_is_as_exact_as_without_fuse(implementation, normal):
    model = NaturalGemma()
    step, weights, inputs = decode_step(model), model.draw_weights(normal), step_inputs(model, 3, normal)
    with jax.default_device(jax.devices("cpu")[0]):
        exact = np.asarray(jax.jit(step)(jax.tree.map(np.float32, weights), *inputs)[0])
    fused, plain = (abs(jax.jit(f)(weights, *inputs)[0] - exact).mean() for f in (ops.fuse(step), step))
    assert fused < 1.25 * plain < 0.05 * abs(exact).mean()
