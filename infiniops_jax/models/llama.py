"""Llama. Several other families are this diagram with other settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.engine.protocol import KV
from infiniops_jax.models.config import Config, read_sizes, require_silu
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.parameters import Linear, SplitGateUp, SplitQKV, TensorNames, Weights
from infiniops_jax.models.rope import read_rope


class LlamaLayer(NamedTuple):
    """The weights of one layer, in the order of their use."""

    attention_norm: jax.Array
    qkv: Linear | SplitQKV
    q_norm: jax.Array | None
    k_norm: jax.Array | None
    attention_out: Linear
    mlp_norm: jax.Array
    gate_up: Linear | SplitGateUp
    down: Linear


class Llama(Decoder):
    """A decoder with an RMSNorm before each branch, RoPE, grouped-query attention and a SwiGLU MLP."""

    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "eos_token_id": 2,
    }
    qkv_modules: ClassVar[tuple[str, ...]] = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    gate_up_modules: ClassVar[tuple[str, ...]] = "mlp.gate_proj", "mlp.up_proj"

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        bias = raw.flag("attention_bias")
        config = read_plain_config(raw, max_model_len)
        return replace(config, qkv_bias=bias, output_bias=bias, mlp_bias=raw.flag("mlp_bias"))

    def layer_tensors(self, names: TensorNames) -> LlamaLayer:
        head_norms, head_size = self.config.head_norms, self.config.head_size
        return LlamaLayer(
            attention_norm=names.norm("input_layernorm"),
            qkv=names.qkv(*self.qkv_modules),
            q_norm=names.norm("self_attn.q_norm", head_size) if head_norms else None,
            k_norm=names.norm("self_attn.k_norm", head_size) if head_norms else None,
            attention_out=names.attention_output("self_attn.o_proj"),
            mlp_norm=names.norm("post_attention_layernorm"),
            gate_up=names.gate_up(*self.gate_up_modules),
            down=names.down("mlp.down_proj"),
        )

    def forward(
        self, weights: Weights, tokens: jax.Array, positions: jax.Array, kv: KV
    ) -> tuple[jax.Array, KV]:
        tables = self.rope_tables(positions)
        x, residual = self.embeddings(tokens, weights.embedding), None
        for index, layer in enumerate(weights.layers):
            x, residual = self.add_and_norm(x, residual, layer.attention_norm)
            q, k, v = self.qkv(x, layer.qkv)
            if self.config.head_norms:
                q, k = self.norm(q, layer.q_norm), self.norm(k, layer.k_norm)
            q, k = self.rotate(q, k, tables[index])
            x, kv = kv.attend(index, q, k, v, softmax_scale=self.config.softmax_scale)
            x = self.attention_output(x, layer.attention_out)

            x, residual = self.add_and_norm(x, residual, layer.mlp_norm)
            x = self.mlp(x, layer.gate_up, layer.down, self.ops.silu_and_mul)
        return self.add_and_norm(x, residual, weights.final_norm)[0], kv


def read_plain_config(raw: Settings, max_model_len: int | None, partial_rope: bool = False) -> Config:
    """The config of a model with SiLU, one RoPE for all layers, and no bias or window."""
    require_silu(raw)
    config = read_sizes(raw)
    rope = read_rope(raw, config.head_size, config.context, max_model_len, partial_rope)
    return replace(config, ropes=(rope,) * config.layers)
