"""The sequences' tokens on the device. They are paged like keys, so the prefix cache keeps them too."""

import jax
import numpy as np

from infiniops_jax.engine.kv_cache import Cache, CacheLayout
from infiniops_jax.engine.protocol import KVLayer
from infiniops_jax.engine.speculation.stored import Stored

# A token is a key of one channel.
HISTORY = CacheLayout((KVLayer(1, 1),), (np.dtype(np.int32),), is_stacked=False, is_replicated=True)


def with_tokens(history: list[Cache], stored: Stored) -> list[Cache]:
    ((pages, unused),) = history
    batch = stored.batch(page_size=pages.shape[1])
    written = pages.ravel().at[batch.slots].set(batch.tokens, mode="drop", wrap_negative_indices=False)
    return [(written.reshape(pages.shape), unused)]


def at_slots(history: list[Cache], slots: jax.Array) -> jax.Array:
    return history[0][0].ravel().take(slots, mode="clip")


def of_rows(history: list[Cache], block_table: jax.Array) -> jax.Array:
    """`[rows, the table's reach]`. Past a row's length it holds other requests' tokens."""
    return history[0][0].take(block_table, axis=0, mode="clip").reshape(len(block_table), -1)
