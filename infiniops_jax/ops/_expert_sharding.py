"""How `fused_experts` is sharded: by token, by expert, and along each expert's width."""

from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Application, Axes, Split
from infiniops_jax.ops import _packing
from infiniops_jax.ops._indexing import in_range
from infiniops_jax.ops._product import summed_over

NO_EXPERT = -1
WEIGHTS = ("w2", "w2_scales", "w1", "w1_scales")


def axes(w1: Any, w1_scales: Any, w2: Any, w2_scales: Any, padding: Any, **_: Any) -> Axes:
    gate_rows, odd = divmod(w1.shape[-2 if w1_scales is None else -3], 2)  # Or octets of rows.
    is_even = not odd and not any(map(any, padding))
    can_cut = is_even and (w2_scales is None or _packing.can_cut_rows(w2, w2_scales))
    width = "width" if can_cut else None
    up = ("experts", width, None, *(() if w1_scales is None else (None,)))
    down = ("experts", None, width, *(() if w2_scales is None else (None,)))
    tokens = ("tokens", None)
    names = {"w2": down, "w2_scales": down, "w1": up, "w1_scales": up}
    names |= dict.fromkeys(("hidden_states", "topk_ids", "topk_weights"), tokens)
    return Axes(names, [tokens], {"width": gate_rows})


def on_shard(shard: Application, split: Split) -> list[jax.Array]:
    if "experts" in split:
        shard = shard.replace(topk_ids=_own_ids(shard, split["experts"]))
    if "width" in split:
        shard = _with_own_gates(shard, split["width"])
    return summed_over(shard, (*split.get("experts", ()), *split.get("width", ())))


def _own_ids(shard: Application, mesh_axes: tuple[str, ...]) -> jax.Array:
    """Another device's experts add nothing here. A bad id is bad on every device."""
    ids, experts = shard["topk_ids"], shard["w1"].shape[shard["layer"] is not None]
    own = ids - jax.lax.axis_index(mesh_axes) * experts
    is_good = in_range(ids, experts * jax.lax.axis_size(mesh_axes))
    return jnp.where(is_good, jnp.where(in_range(own, experts), own, NO_EXPERT), ids)


def _with_own_gates(shard: Application, mesh_axes: tuple[str, ...]) -> Application:
    """An even split of `w1` gives some devices only gates, so they trade rows to match their `w2`."""
    weights = {name: shard[name] for name in WEIGHTS if shard[name] is not None}
    changes: dict[str, Any] = {}
    if (layer := shard["layer"]) is not None:  # Only that layer travels.
        changes["layer"] = jnp.where(in_range(layer, len(shard["w1"])), jnp.int32(0), -1)
        weights = {name: jax.lax.dynamic_slice_in_dim(each, layer, 1) for name, each in weights.items()}
    for name in sorted(weights.keys() & {"w1", "w1_scales"}):
        # One mesh axis at a time: `ppermute` numbers several in the mesh's order, and not in ours.
        for mesh_axis in reversed(mesh_axes):
            weights[name] = _trade_halves(weights[name], 1 if layer is None else 2, mesh_axis)
    return shard.replace(**weights, **changes)


def _trade_halves(rows: jax.Array, axis: int, mesh_axis: str) -> jax.Array:
    """Of `2n` blocks, device `d` has `2d` and `2d + 1`, and gets `d` and `n + d`."""
    count, device = jax.lax.axis_size(mesh_axis), jax.lax.axis_index(mesh_axis)
    first, second = jnp.split(rows, 2, axis)
    # In a round, a device gets only one block. So with an even count, those with `up` send in reverse.
    is_reversed = [count % 2 == 0 and 2 * each >= count for each in range(count)]
    sent = jnp.where(jnp.array(is_reversed)[device], jnp.stack([second, first]), jnp.stack([first, second]))
    got, is_up = [], [False] * count
    for turn in range(2):
        blocks = [2 * each + (turn ^ is_reversed[each]) for each in range(count)]
        pairs = [(sender, block % count) for sender, block in enumerate(blocks)]
        got.append(jax.lax.ppermute(sent[turn], mesh_axis, pairs))
        for block in blocks:
            is_up[block % count] = block >= count
    in_order = jnp.array(is_up)[device]  # Whether `up` came last.
    return jnp.where(in_order, jnp.concatenate(got, axis), jnp.concatenate(got[::-1], axis))
