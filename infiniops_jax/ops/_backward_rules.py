"""How `flash_attn_backward` is batched, and sharded over devices."""

from typing import Any

import jax
import jax.numpy as jnp

from infiniops_jax._primitive import Application, Axes, Batch, Split
from infiniops_jax.ops._indexing import MAX_INDEX
from infiniops_jax.ops._varlen_rules import Members

_SHARING_ONE_KV_HEAD = "query_heads"


def heads_axis(k: Any) -> str:
    """The name of the heads' axis, which tells `on_shard` whether the devices share their keys."""
    return _SHARING_ONE_KV_HEAD if k.shape[-2] == 1 else "heads"


def axes(k: Any, **_: Any) -> Axes:
    heads = heads_axis(k)
    by_head = dict.fromkeys(("k", "v", "q", "out", "dout", "lse", "dlse"), (heads, None))
    return Axes(by_head | {"alibi_slopes": (heads,)}, [(heads, None)] * 3)


def on_shard(shard: Application, split: Split) -> list[jax.Array]:
    dq, *of_keys = shard.bind()
    if _SHARING_ONE_KV_HEAD in split:
        of_keys = jax.lax.psum(of_keys, split[_SHARING_ONE_KV_HEAD])
    return [dq, *of_keys]


def batched(batch: Batch) -> list[jax.Array] | None:
    """Packs the members end to end. Each has its own gradients, so shared keys are repeated."""
    total_q, total_k = batch["q"].shape[-3], batch["k"].shape[-3]
    if batch.size * max(total_q, total_k) > MAX_INDEX:
        return None
    members = Members(batch, total_k)
    changes = {name: batch.joined(name) for name in ("dout", "q", "k", "v", "out")}
    for name in ("lse", "dlse"):
        if batch[name] is not None:
            changes[name] = jax.lax.collapse(jnp.moveaxis(batch.stacked(name), 0, 1), 1, 3)
    key_bounds = members.key_bounds(total_k)
    first_keys = jnp.arange(batch.size, dtype=jnp.int32)[:, None] * total_k
    dq, *of_keys = batch.bind(**changes, **members.queries(), cu_seqlens_k=(first_keys + key_bounds).ravel())
    return [
        members.marked(batch.parted(dq), members.query_bounds, 1, 0),
        *(members.marked(batch.parted(each), key_bounds, 1, 0) for each in of_keys),
    ]
