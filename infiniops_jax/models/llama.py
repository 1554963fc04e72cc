"""Llama. Several other families are this diagram with other settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import jax

from infiniops_jax.checkpoint.settings import Settings
from infiniops_jax.engine.protocol import KV
from infiniops_jax.models.config import Config, read_sizes, require_silu
from infiniops_jax.models.decoder import Decoder
from infiniops_jax.models.layers import SharedLayers
from infiniops_jax.models.parameters import ExpertLayer, Linear, SplitGateUp, SplitQKV, TensorNames, Weights
from infiniops_jax.models.rope import read_rope

QKV_MODULES = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
_GATE_UP_MODULES = "mlp.gate_proj", "mlp.up_proj"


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
    qkv_modules: ClassVar[tuple[str, ...]] = QKV_MODULES
    gate_up_modules: ClassVar[tuple[str, ...]] = _GATE_UP_MODULES

    @classmethod
    def read_config(cls, raw: Settings, max_model_len: int | None) -> Config:
        bias = raw.flag("attention_bias")
        config = read_plain_config(raw, max_model_len)
        return replace(config, qkv_bias=bias, output_bias=bias, mlp_bias=raw.flag("mlp_bias"))

    def layer_tensors(self, names: TensorNames) -> LlamaLayer | ExpertLayer:
        layer = llama_layer_tensors(names, self.qkv_modules, self.gate_up_modules)
        return ExpertLayer(*layer[:-2], *names.experts()) if names.expert_names else layer

    def diagram(
        self, weights: Weights, tokens: jax.Array, positions: jax.Array, kv: KV
    ) -> tuple[jax.Array, KV, list[jax.Array]]:
        tables, streams = self.rope_tables(positions), []
        x, residual = self.embed(weights, tokens), None
        for index, layer in enumerate(weights.layers):
            x, residual = self.add_and_norm(x, residual, layer.attention_norm)
            streams.append(residual)
            x, residual, kv = llama_layer(self, layer, index, x, residual, tables[index], kv)
        x, residual = self.add_and_norm(x, residual, weights.final_norm)
        return x, kv, [*streams, residual]


def llama_layer_tensors(
    names: TensorNames, qkv: tuple[str, ...] = QKV_MODULES, gate_up: tuple[str, ...] = _GATE_UP_MODULES
) -> LlamaLayer:
    head_norms, head_size = names.config.head_norms, names.config.head_size
    return LlamaLayer(
        attention_norm=names.norm("input_layernorm"),
        qkv=names.qkv(*qkv),
        q_norm=names.norm("self_attn.q_norm", head_size) if head_norms else None,
        k_norm=names.norm("self_attn.k_norm", head_size) if head_norms else None,
        attention_out=names.attention_output("self_attn.o_proj"),
        mlp_norm=names.norm("post_attention_layernorm"),
        gate_up=names.gate_up(*gate_up),
        down=names.down("mlp.down_proj"),
    )


def llama_layer(
    model: SharedLayers, layer: Any, index: int, x: jax.Array, residual: jax.Array, table: jax.Array, kv: KV
) -> tuple[jax.Array, jax.Array, KV]:
    """A layer from after its first norm. It gives the MLP's output, and the residual to add that to."""
    q, k, v = model.qkv(x, layer.qkv)
    if model.config.head_norms:
        q, k = model.norm(q, layer.q_norm), model.norm(k, layer.k_norm)
    q, k = model.rotate(q, k, table)
    x, kv = kv.attend(index, q, k, v, softmax_scale=model.config.softmax_scale)
    x = model.attention_output(x, layer.attention_out)

    x, residual = model.add_and_norm(x, residual, layer.mlp_norm)
    if isinstance(layer, ExpertLayer):
        return model.experts(x, layer.router, layer.w1, layer.w2), residual, kv
    return model.mlp(x, layer.gate_up, layer.down, model.ops.silu_and_mul), residual, kv


def read_plain_config(raw: Settings, max_model_len: int | None, partial_rope: bool = False) -> Config:
    """The config of a model with SiLU, one RoPE for all layers, and no bias or window."""
    require_silu(raw)
    config = read_sizes(raw)
    rope = read_rope(raw, config.head_size, config.context, max_model_len, partial_rope)
    return replace(config, ropes=(rope,) * config.layers)
