"""Gemma 3's language model, from a text checkpoint or a multimodal one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.engine.protocol import KV
from infiniops_jax.models.config import FULL, SLIDING, Config, read_sizes, read_sliding_layers
from infiniops_jax.models.decoder import BODY, HEAD, Decoder
from infiniops_jax.models.parameters import Linear, SplitGateUp, SplitQKV, TensorNames, Weights
from infiniops_jax.models.rope import Rope, read_rope

# A multimodal config has these outside its `text_config`.
_OUTER_KEYS = "bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings"


class Gemma3Layer(NamedTuple):
    """The weights of one layer, in the order of their use."""

    attention_norm: jax.Array
    qkv: Linear | SplitQKV
    q_norm: jax.Array
    k_norm: jax.Array
    attention_out: Linear
    attention_out_norm: jax.Array
    mlp_norm: jax.Array
    gate_up: Linear | SplitGateUp
    down: Linear
    mlp_out_norm: jax.Array


class Gemma3(Decoder):
    """A decoder with a norm before and after each branch, a GELU MLP, and mostly sliding layers."""

    architectures = "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"
    # Published multimodal configs leave out even the sizes that have these values.
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "eos_token_id": 1,
    }
    locations = (
        (BODY, HEAD),
        ("language_model.model.", "language_model.lm_head.weight"),
        ("model.language_model.", HEAD),
        ("language_model.", "language_model.lm_head.weight"),
    )

    @classmethod
    def text_config(cls, raw: Settings) -> Settings:
        if raw.get("model_type") == "gemma3_text" or "text_config" not in raw:
            return Settings(raw, model_type="gemma3_text", architectures=[cls.architectures[0]])
        text = raw.section("text_config") | {key: raw[key] for key in _OUTER_KEYS if raw.get(key) is not None}
        if dtype := raw.text("dtype") or raw.text("torch_dtype"):
            text["dtype"] = dtype
        return Settings(text, model_type="gemma3_text", architectures=[cls.architectures[0]])

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        if raw.value("hidden_activation", "gelu_pytorch_tanh") not in ("gelu_pytorch_tanh", "gelu_new"):
            raw.refuse("hidden_activation", "'gelu_pytorch_tanh'")
        if raw.flag("use_bidirectional_attention"):
            raw.refuse("use_bidirectional_attention", "false, because attention is causal")
        for key in ("attn_logit_softcapping", "final_logit_softcapping"):
            if raw.get(key) is not None:
                raw.refuse(key, "null, as in every published Gemma 3")

        config, bias = read_sizes(raw), raw.flag("attention_bias")
        sliding = read_sliding_layers(
            raw,
            config.layers,
            by_default=lambda index: (index + 1) % raw.integer("sliding_window_pattern", 6) > 0,
        )
        window = min(raw.integer("sliding_window"), config.context) if any(sliding) else None
        ropes = {slides: _read_rope(raw, slides, config, max_model_len) for slides in set(sliding)}
        return replace(
            config,
            windows=tuple(window if slides else None for slides in sliding),
            ropes=tuple(ropes[slides] for slides in sliding),
            qkv_bias=bias,
            output_bias=bias,
            softmax_scale=raw.number("query_pre_attn_scalar", 256) ** -0.5,
            embedding_scale=config.hidden**0.5,
        )

    def layer_tensors(self, names: TensorNames) -> Gemma3Layer:
        return Gemma3Layer(
            attention_norm=names.norm("input_layernorm"),
            qkv=names.qkv("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            q_norm=names.norm("self_attn.q_norm", self.config.head_size),
            k_norm=names.norm("self_attn.k_norm", self.config.head_size),
            attention_out=names.attention_output("self_attn.o_proj"),
            attention_out_norm=names.norm("post_attention_layernorm"),
            mlp_norm=names.norm("pre_feedforward_layernorm"),
            gate_up=names.gate_up("mlp.gate_proj", "mlp.up_proj"),
            down=names.down("mlp.down_proj"),
            mlp_out_norm=names.norm("post_feedforward_layernorm"),
        )

    def embed(self, weights: Weights, tokens: jax.Array) -> jax.Array:
        x = self.ops.embedding(tokens, weights.embedding)
        return x * jnp.asarray(
            self.config.embedding_scale, x.dtype
        )  # It was trained with the factor rounded.

    def diagram(
        self, weights: Weights, tokens: jax.Array, positions: jax.Array, kv: KV
    ) -> tuple[jax.Array, KV, list[jax.Array]]:
        tables, streams = self.rope_tables(positions), []
        x, residual = self.embed(weights, tokens), None
        for index, layer in enumerate(weights.layers):
            x, residual = self.add_and_norm(x, residual, _one_plus(layer.attention_norm))
            streams.append(residual)
            q, k, v = self.qkv(x, layer.qkv)
            q, k = self.norm(q, _one_plus(layer.q_norm)), self.norm(k, _one_plus(layer.k_norm))
            q, k = self.rotate(q, k, tables[index])
            x, kv = kv.attend(index, q, k, v, softmax_scale=self.config.softmax_scale)
            x = self.attention_output(x, layer.attention_out)
            x = self.norm(x, _one_plus(layer.attention_out_norm))

            x, residual = self.add_and_norm(x, residual, _one_plus(layer.mlp_norm))
            x = self.mlp(x, layer.gate_up, layer.down, self.ops.gelu_tanh_and_mul)
            x = self.norm(x, _one_plus(layer.mlp_out_norm))
        x, residual = self.add_and_norm(x, residual, _one_plus(weights.final_norm))
        return x, kv, [*streams, residual]


def _one_plus(weight: jax.Array) -> jax.Array:
    """A norm's scale. In 16 bits, the sum would lose most of a small weight."""
    return 1 + weight.astype(jnp.float32)


def _read_rope(raw: Settings, slides: bool, config: Config, max_model_len: int | None) -> Rope:
    """transformers 5 has an object for each type of layer. In version 4, only full layers are scaled."""
    by_type = raw.section("rope_parameters")
    if by_type.keys() - {FULL, SLIDING}:
        raw.refuse("rope_parameters", f"an object with the keys {FULL!r} and {SLIDING!r}")
    if slides:
        given, theta = by_type.section(SLIDING), raw.number("rope_local_base_freq", 1e4)
    else:
        given = Settings(by_type.section(FULL) | raw.section("rope_scaling"))
        theta = raw.number("rope_theta", 1e6)
    own = Settings(
        rope_parameters=given, rope_theta=theta, partial_rotary_factor=raw.get("partial_rotary_factor")
    )
    return read_rope(own, config.head_size, config.context, max_model_len)
