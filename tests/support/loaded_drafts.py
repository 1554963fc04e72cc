"""Loads a target and its draft with no engine, and runs a head on whole sequences."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

import infiniops_jax as ops
from infiniops_jax.engine.devices import AXIS
from infiniops_jax.engine.packed_weights import fit_specs
from infiniops_jax.engine.speculation.protocol import Target
from infiniops_jax.llama import PackedKV
from infiniops_jax.llama.drafts import DraftLoader
from infiniops_jax.llama.engine_options import EngineOptions
from infiniops_jax.llama.loading import load_checkpoint
from infiniops_jax.llama.speculative_config import SpeculativeConfig


def load_pair(target, draft, dtype="auto", load_format="auto", size=1, implementation=None, **keys):
    """`target` is a folder or a `LoadedModel`, and `keys` are those of `speculative_config`."""
    options = EngineOptions(tensor_parallel_size=size, implementation=implementation)
    if not isinstance(target, tuple):
        target = load_checkpoint(target, None, dtype, load_format, None, None, options)
    config = SpeculativeConfig.of({"model": draft, **keys})
    return target, DraftLoader(config, options, load_format).load(target)


def whole_sequence(layers, length):
    """A `kv` with no cache."""
    model = SimpleNamespace(vocab_size=1, context_length=length, kv_layers=layers, forward=None, logits=None)
    return PackedKV(model, np.array([0, length]), length)


def head_logits(target, draft, tokens, steps):
    """The last `steps - 1` tokens count as drafted. The logits are those for each, and for one more.

    They are over the target's vocabulary, with -inf where the head has no token.
    """
    model, head, specs = target.model, draft.model, [jax.P(), jax.P()]
    if target.devices.size > 1:
        model, specs[0] = model.shard(target.weights, target.devices.size, AXIS)
    if draft.is_sharded:
        head, specs[1] = head.shard(draft.weights, target.devices.size, AXIS)
        specs[1] = fit_specs(draft.weights, jax.tree.broadcast(specs[1], draft.weights), target.devices.size)
    known = len(tokens) - steps

    def run(their_weights, weights, tokens):
        lender, kv = Target(model, their_weights), whole_sequence(model.kv_layers, known)
        arguments = their_weights, tokens[:known], np.arange(known), kv
        if head.target_layers:
            streams = model.forward_with_streams(*arguments, head.target_layers)[2]
        else:
            streams = [model.forward(*arguments)[0]]
        states, logits = head.from_target(weights, streams), []
        for count in range(known, known + steps):
            kv = whole_sequence(head.kv_layers, count)
            last = head.forward(weights, lender, tokens[1 : count + 1], states, np.arange(count), kv)[0][-1:]
            states = jnp.concatenate([states, last])
            logits.append(head.logits(weights, lender, last))
        return jnp.concatenate(logits)

    weights = draft.weights if draft.is_sharded else jax.device_put(draft.weights, target.devices.sharding())
    on_each = target.devices.on_each(ops.fuse(run), (*specs, jax.P()), jax.P())
    logits = np.asarray(jax.jit(on_each)(target.weights, weights, np.asarray(tokens, np.int32)))
    if (ids := head.target_ids(draft.weights)) is None:
        return logits
    whole = np.full((steps, model.vocab_size), -np.inf, logits.dtype)
    whole[:, np.asarray(ids)] = logits
    return whole
