"""OLMo 2."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.engine.protocol import KV
from infiniops_jax.models.config import Config
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.llama import read_plain_config
from infiniops_jax.models.parameters import Linear, SplitGateUp, SplitQKV, TensorNames, Weights


class Olmo2Layer(NamedTuple):
    """The weights of one layer, in the order of their use."""

    qkv: Linear | SplitQKV
    q_norm: jax.Array
    k_norm: jax.Array
    attention_out: Linear
    attention_out_norm: jax.Array
    gate_up: Linear | SplitGateUp
    down: Linear
    mlp_out_norm: jax.Array


class Olmo2(Decoder):
    """A decoder that normalises each branch's output and not its input, and q and k over all their heads."""

    architectures = ("Olmo2ForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 50279,
    }

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        bias = raw.flag("attention_bias")
        return replace(read_plain_config(raw, max_model_len), qkv_bias=bias, output_bias=bias)

    def layer_tensors(self, names: TensorNames) -> Olmo2Layer:
        config = self.config
        return Olmo2Layer(
            qkv=names.qkv("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            q_norm=names.norm("self_attn.q_norm", config.heads * config.head_size),
            k_norm=names.norm("self_attn.k_norm", config.kv_heads * config.head_size),
            attention_out=names.attention_output("self_attn.o_proj"),
            attention_out_norm=names.norm("post_attention_layernorm"),
            gate_up=names.gate_up("mlp.gate_proj", "mlp.up_proj"),
            down=names.down("mlp.down_proj"),
            mlp_out_norm=names.norm("post_feedforward_layernorm"),
        )

    def diagram(
        self, weights: Weights, tokens: jax.Array, positions: jax.Array, kv: KV
    ) -> tuple[jax.Array, KV, list[jax.Array]]:
        tables, streams = self.rope_tables(positions), []
        x = self.embed(weights, tokens)
        for index, layer in enumerate(weights.layers):
            streams.append(x)
            q, k, v = self.qkv(x, layer.qkv)
            q, k = self.norm_over_heads(q, layer.q_norm), self.norm_over_heads(k, layer.k_norm)
            q, k = self.rotate(q, k, tables[index])
            heads, kv = kv.attend(index, q, k, v)
            x += self.norm(self.attention_output(heads, layer.attention_out), layer.attention_out_norm)

            x += self.norm(self.mlp(x, layer.gate_up, layer.down, self.ops.silu_and_mul), layer.mlp_out_norm)
        return self.norm(x, weights.final_norm), kv, [*streams, x]
