"""Small models on the protocol that are no Llama, and their plain definition in NumPy."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from infiniops_jax.llama import KVLayer

VOCABULARY, WIDTH, CONTEXT, GROUP = 97, 48, 4096, 2
ALIKE = (KVLayer(2, 32),) * 3
UNALIKE = (KVLayer(1, 64, window=5), KVLayer(2, 16), KVLayer(4, 32, window=1))


@dataclass(frozen=True)
class Toy:
    """Each layer is attention and a tanh, with sines for positions."""

    kv_layers: tuple = UNALIKE
    softmax_scale: float | None = None
    softcap: float = 0.0
    axis: str | None = None
    vocab_size: int = VOCABULARY
    context_length: int = CONTEXT

    def forward(self, weights, tokens, positions, kv):
        x = weights["embedding"][tokens]
        x += jnp.sin(positions[:, None] / (1 + jnp.arange(WIDTH)[None])).astype(x.dtype)
        return self.layers(weights["layers"], x, kv)

    def layers(self, weights, x, kv):
        for index, own in enumerate(weights):
            x, kv = self.layer(own, index, x, kv)
        return x, kv

    def layer(self, own, index, x, kv):
        q, k, v = (jnp.einsum("tw,whd->thd", x, own[name]) for name in "qkv")
        out, kv = kv.attend(index, q, k, v, softmax_scale=self.softmax_scale, softcap=self.softcap)
        out = jnp.einsum("thd,hdw->tw", out, own["o"])
        return jnp.tanh(x + (jax.lax.psum(out, self.axis) if self.axis else out)), kv

    def logits(self, weights, hidden):
        return hidden @ weights["embedding"].T / 2


class ScannedToy(Toy):
    """The same, over weights that `stacked` gives."""

    def layers(self, weights, x, kv):
        def body(carry, layer):
            return self.layer(*layer, *carry), None

        return jax.lax.scan(body, (x, kv), (weights, jnp.arange(len(self.kv_layers))))[0]

    def shard(self, weights, size, axis_name):
        layers = tuple(replace(layer, kv_heads=layer.kv_heads // size) for layer in self.kv_layers)
        specs = dict.fromkeys("qkv", P(None, None, axis_name)) | {"o": P(None, axis_name)}
        return replace(self, kv_layers=layers, axis=axis_name), {"embedding": P(), "layers": specs}


def toy_weights(layers, dtype="float16", seed=0):
    rng = np.random.default_rng(seed)

    def draw(*shape, inputs=WIDTH):
        return (rng.normal(size=shape) * 1.5 / inputs**0.5).astype(dtype)

    def layer(heads, size):
        kv = {name: draw(WIDTH, heads, size) for name in "kv"}
        o = draw(heads * GROUP, size, WIDTH, inputs=heads * GROUP * size)
        return kv | {"q": draw(WIDTH, heads * GROUP, size), "o": o}

    return {
        "embedding": draw(VOCABULARY, WIDTH, inputs=4),
        "layers": [layer(each.kv_heads, each.head_size) for each in layers],
    }


def stacked(weights):
    return weights | {"layers": jax.tree.map(lambda *each: np.stack(each), *weights["layers"])}


def toy_logprobs(model, weights, tokens):
    """After each token, the log-probability of every next one, in float64."""
    weights = jax.tree.map(lambda array: np.asarray(array, np.float64), weights)
    at = np.arange(len(tokens))
    x = weights["embedding"][tokens] + np.sin(at[:, None] / (1 + np.arange(WIDTH)))
    for layer, own in zip(model.kv_layers, weights["layers"], strict=True):
        q, k, v = (np.tensordot(x, own[name], 1).swapaxes(0, 1) for name in "qkv")
        scores = q @ k.repeat(GROUP, 0).swapaxes(1, 2) * (model.softmax_scale or layer.head_size**-0.5)
        if model.softcap:
            scores = model.softcap * np.tanh(scores / model.softcap)
        distance = at[:, None] - at
        seen = np.exp(scores) * ((distance >= 0) & (distance < (layer.window or len(at))))
        out = seen / seen.sum(-1, keepdims=True) @ v.repeat(GROUP, 0)
        x = np.tanh(x + np.tensordot(out.swapaxes(0, 1), own["o"], 2))
    logits = x @ weights["embedding"].T / 2
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def assert_toy_is_greedy(model, weights, prompt, result, tolerance=0.03):
    logprobs = toy_logprobs(model, weights, [*prompt, *result.token_ids])[len(prompt) - 1 : -1]
    chosen = logprobs[np.arange(len(logprobs)), result.token_ids]
    np.testing.assert_allclose(result.logprobs, chosen, atol=tolerance)
    np.testing.assert_allclose(chosen, logprobs.max(-1), atol=tolerance)
