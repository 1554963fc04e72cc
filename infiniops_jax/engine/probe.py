"""Traces a model once, to check it against the protocol and to learn its cache and its experts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from infiniops_jax.engine.devices import Devices
from infiniops_jax.engine.expert_calls import ExpertCall, expert_calls
from infiniops_jax.engine.kv_cache import CacheLayout
from infiniops_jax.engine.protocol import KVLayer, Model, checked_layer, is_traced, kv_scales_of
from infiniops_jax.engine.weights import PlacedWeights

PROBE_TOKENS, _LOGIT_ROWS = 11, 7  # Sizes that a model is unlikely to have on another axis.


class _Findings:
    """What a trace has shown so far."""

    def __init__(self, layers: Sequence[KVLayer]) -> None:
        self.layers = tuple(layers)
        self.dtypes: dict[int | None, np.dtype] = {}  # By layer. `None` is a traced one.
        self.visits: np.ndarray | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _ProbeKV:
    """A `kv` that only counts the calls for each layer. A call whose `kv` the model drops does not count."""

    visits: Any  # It stays a NumPy array until JAX traces it.
    findings: _Findings = field(metadata={"static": True})

    def attend(
        self,
        layer: Any,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        softmax_scale: float | None = None,
        softcap: float = 0.0,
    ) -> tuple[jax.Array, Self]:
        layers = self.findings.layers
        checked_layer(layers, layer, PROBE_TOKENS, q, k, v)
        self.findings.dtypes[None if is_traced(layer) else int(layer)] = k.dtype
        return q, replace(self, visits=self.visits + (layer == np.arange(len(layers))))


def probe_inputs(model: Model) -> tuple[jax.Array, _ProbeKV]:
    """Tokens and a `kv` to trace `forward` with."""
    return _inputs(_Findings(model.kv_layers))


def _inputs(findings: _Findings) -> tuple[jax.Array, _ProbeKV]:
    return jnp.zeros(PROBE_TOKENS, jnp.int32), _ProbeKV(np.zeros(len(findings.layers), np.int32), findings)


def probe(model: Model, weights: PlacedWeights, devices: Devices) -> tuple[CacheLayout, list[ExpertCall]]:
    """The layout of a cache in the dtypes of the model's keys, and any experts. `model` is one device's."""
    findings, tree = _Findings(model.kv_layers), weights.tree

    def count_visits(arrays: list[jax.Array]) -> Any:
        tokens, kv = _inputs(findings)
        hidden, kv = _checked_outputs(model.forward(tree.join(arrays), tokens, tokens, kv))
        _check_logits(model.logits(tree.join(arrays), hidden[:_LOGIT_ROWS]), model.vocab_size)
        kv_scales_of(model, tree.join(arrays))
        findings.visits = kv.visits if isinstance(kv.visits, np.ndarray) else None
        return kv.visits

    with jax.set_mesh(None):  # As on the engine's thread, a trainer's mesh is not in force.
        traced = jax.jit(devices.on_each(count_visits, (weights.specs,), PartitionSpec())).trace(
            weights.arrays
        )
        # Counts that JAX has traced must be computed. That is quick: they need none of the model.
        visits = findings.visits if findings.visits is not None else traced.lower().compile()(weights.arrays)
    return _layout(findings, np.asarray(visits)), list(expert_calls(traced.jaxpr.jaxpr, PROBE_TOKENS))


def _layout(findings: _Findings, visits: np.ndarray) -> CacheLayout:
    for layer, count in enumerate(visits.tolist()):
        if count != 1:
            raise ValueError(
                f"`forward` must call `kv.attend` once for each of its {len(findings.layers)} `kv_layers`, "
                f"and pass on the `kv` that each call returns. It attended {count} times for layer {layer}."
            )
    if None not in findings.dtypes:
        return CacheLayout(findings.layers, tuple(findings.dtypes[i] for i in range(len(visits))), False)
    for index, dtype in findings.dtypes.items():
        if dtype != findings.dtypes[None]:
            raise ValueError(
                f"Layer {index}: the keys must be {findings.dtypes[None]} like a traced layer's, got {dtype}."
            )
    return CacheLayout(findings.layers, (findings.dtypes[None],) * len(visits), True)


def _checked_outputs(outputs: Any) -> tuple[jax.Array, _ProbeKV]:
    if not (isinstance(outputs, tuple | list) and len(outputs) == 2 and isinstance(outputs[1], _ProbeKV)):
        raise ValueError(f"`forward` must return `(hidden, kv)`, got {outputs!r:.200}.")
    if not is_float_matrix(hidden := outputs[0]):
        raise ValueError(
            f"For {PROBE_TOKENS} tokens, `forward` must return floats of shape [{PROBE_TOKENS}, width], "
            f"got {hidden!r:.200}."
        )
    return hidden, outputs[1]


def _check_logits(logits: Any, vocab_size: int) -> None:
    if not is_float_matrix(logits, vocab_size, _LOGIT_ROWS):
        raise ValueError(
            f"For {_LOGIT_ROWS} rows and a `vocab_size` of {vocab_size}, `logits` must return floats "
            f"of shape [{_LOGIT_ROWS}, {vocab_size}], got {logits!r:.200}."
        )


def is_float_matrix(array: Any, width: int | None = None, rows: int = PROBE_TOKENS) -> bool:
    """Of any width, if none is given."""
    if not (isinstance(array, jax.Array | jax.ShapeDtypeStruct) and array.ndim == 2):
        return False
    return jnp.issubdtype(array.dtype, jnp.floating) and array.shape == (rows, width or array.shape[1])
