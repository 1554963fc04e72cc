"""Builds the arguments of an attention call from a short description, with junk in all it must not use."""

from dataclasses import dataclass

import numpy as np

from support.attention_rows import ScoringOptions
from support.fp8 import FP8, as_stored
from support.kvcache import PADDING
from support.slots import paged_slots

JUNK_ENTRIES = np.int32([-1, 0, 2**31 - 1, -(2**31), 10**6])


def bounds(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def fp8_scale(rng, kind, kv_heads):
    """`kind` is "absent", "float", "scalar", "one" or "per head". No scale is a power of two."""
    scales = rng.uniform(0.02, 1.5, kv_heads).astype(np.float32)
    return {"float": float(scales[0]), "scalar": scales[0], "one": scales[:1], "per head": scales}.get(kind)


def random_tree(rng, nodes):
    """Each node sees itself and its ancestors."""
    mask = np.eye(nodes, dtype=bool)
    for node in range(1, nodes):
        mask[node] |= mask[rng.integers(node)]
    return mask


def tree_mask(rng, kind, batch, queries):
    """`kind` is "shared", "per sequence", or "arbitrary", which is no tree and has an empty row."""
    if kind == "shared":
        return random_tree(rng, queries)
    if kind == "per sequence":
        return np.stack([random_tree(rng, queries) for _ in range(batch)])
    mask = rng.random((batch, queries, queries)) < 0.5
    mask[np.arange(batch), rng.integers(queries, size=batch)] = False
    return mask


@dataclass(frozen=True, kw_only=True)
class AttentionCase:
    dtype: str = "bfloat16"
    fp8: str | None = None  # The cache's dtype, if it is not `dtype`.
    scales: str = "absent"
    kv_heads: int = 2
    group: int = 2
    head_size: int = 64
    page_size: int | None = None
    spare: int = 1  # How much room there is beyond what is needed: in pages, rows and table entries.
    layer: int | None = None
    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    alibi: str | None = None  # "per head" or "per sequence".
    lse: bool = True
    junk: float = np.nan
    seed: int = 0

    def _tokens(self, rng, *count):
        return rng.standard_normal((*count, self.kv_heads, self.head_size), np.float32).astype(self.dtype)

    def _queries(self, rng, *count):
        # A few keys get most of the weight, so that losing any part of a sequence shows.
        shape = (*count, self.kv_heads * self.group, self.head_size)
        return (2 * rng.standard_normal(shape, np.float32)).astype(self.dtype)

    def _options(self, rng, batch):
        heads = self.kv_heads * self.group
        slopes = (2 ** rng.uniform(-10, -1, (batch + 1, heads))).astype(np.float32)
        return {
            "softmax_scale": self.softmax_scale,
            "causal": self.causal,
            "window_size": self.window_size,
            "softcap": self.softcap,
            "alibi_slopes": {"per head": slopes[0], "per sequence": slopes[1:]}.get(self.alibi),
            "layer": None if self.layer is None else np.int32(self.layer),
            "k_scale": fp8_scale(rng, self.scales, self.kv_heads),
            "v_scale": fp8_scale(rng, self.scales, self.kv_heads),
        }

    def _first_seen(self, queries, keys):
        """The keys before this one are left of every query's window."""
        seen = ScoringOptions(window_size=self.window_size, causal=self.causal).visible(queries, keys).any(0)
        return int(seen.argmax()) if seen.any() else keys

    def _page_table(self, rng, firsts, ends, width):
        """Shuffled pages for the keys from `firsts` to `ends`. Returns the table and the page count."""
        entry = np.arange(width)
        firsts, ends = (np.array(x, int)[:, None] for x in (firsts, ends))
        used = (entry >= firsts // self.page_size) & (entry * self.page_size < ends)
        pages = int(used.sum()) + self.spare
        table = rng.choice(JUNK_ENTRIES, used.shape)
        table[used] = rng.permutation(pages)[: used.sum()]
        return table, pages

    def _cache(self, rng, shape, filled, scale):
        """Junk, with random tokens in the slots that the arrays in `filled` list."""
        assert self.fp8 in (None, *FP8)
        layers = 1 if self.layer is None else self.layer + 1 + self.spare % 2
        cache = np.empty((layers, *shape, self.kv_heads, self.head_size), self.fp8 or self.dtype)
        cache.fill(self.junk)
        slots = np.concatenate([np.zeros(0, int), *filled])
        tokens = as_stored(self._tokens(rng, len(slots)), cache.dtype, scale)
        cache[(self.layer or 0, *np.unravel_index(slots, shape))] = tokens
        return cache[0] if self.layer is None else cache


@dataclass(frozen=True, kw_only=True)
class KvcacheCase(AttentionCase):
    lengths: tuple[int, ...]  # Before the append.
    lengths_as: str = "array"  # Or, if they are all the same, "int", "scalar" or "absent".
    queries: int = 1
    new_tokens: int | None = None
    rotary_pairs: int = 0
    rotary_interleaved: bool = True
    batch_idx: bool = False
    leftpad: tuple[int, ...] | None = None
    num_splits: int = 0
    tree: str | None = None  # A kind of `tree_mask`.

    def arguments(self):
        rng, batch = np.random.default_rng(self.seed), len(self.lengths)
        new, lengths = self.new_tokens or 0, np.array(self.lengths, np.int32)
        arguments = self._options(rng, batch) | {
            "q": self._queries(rng, batch, self.queries),
            "num_splits": self.num_splits,
            "return_softmax_lse": self.lse,
        }
        if self.lengths_as != "absent":
            forms = {"array": lengths, "scalar": lengths[0], "int": self.lengths[0]}
            arguments["cache_seqlens"] = forms[self.lengths_as]
        if self.leftpad is not None:
            arguments["cache_leftpad"] = np.array(self.leftpad, np.int32)
        if self.new_tokens is not None:
            arguments |= {"k": self._tokens(rng, batch, new), "v": self._tokens(rng, batch, new)}
        if self.rotary_pairs:
            arguments |= self._rotary(rng, arguments["k"])
        if self.tree:
            arguments["tree_mask"] = tree_mask(rng, self.tree, batch, self.queries)

        olds = lengths.clip(0)
        ends = np.where(lengths == PADDING, 0, lengths + new)
        firsts = [
            min(old, pad + self._first_seen(self.queries, max(end - pad, 0)))
            for old, end, pad in zip(olds, ends, self.leftpad or [0] * batch, strict=True)
        ]
        longest, room = int(ends.max()), 0 if self.lengths_as == "absent" else self.spare
        if self.page_size:
            table, pages = self._page_table(rng, firsts, ends, -(-longest // self.page_size) + room)
            shape, arguments["block_table"] = (pages, self.page_size), table
        else:
            shape, table = (batch + self.spare, longest + room), np.arange(batch)[:, None]
            if self.batch_idx:
                # Sequences that only read may share a row.
                shared = self.new_tokens is None and self.spare == 0
                table = rng.choice(shape[0], (batch, 1), replace=shared).astype(np.int32)
                arguments["cache_batch_idx"] = table[:, 0]
        filled = [paged_slots(table[b], olds[b], *shape)[firsts[b] :] for b in range(batch) if olds[b]]
        return arguments | {
            f"{name}_cache": self._cache(rng, shape, filled, arguments[f"{name}_scale"]) for name in "kv"
        }

    def _rotary(self, rng, k):
        """Tables with just the rows that are used, and the new keys.

        Both have 11 bits at most, so their products are exact in float32, and a rotated key has the
        same bits with and without fused multiply-adds.
        """
        queries = self.queries if self.causal or self.window_size != (-1, -1) else 1
        rows = max(*self.lengths, 0) + max(self.new_tokens, queries)
        angles = rng.uniform(-np.pi, np.pi, (rows, self.rotary_pairs))
        arrays = {"rotary_cos": np.cos(angles), "rotary_sin": np.sin(angles), "k": k.astype(np.float32)}
        return {"rotary_interleaved": self.rotary_interleaved} | {
            name: array.astype(np.float16).astype(np.float32).astype(self.dtype)
            for name, array in arrays.items()
        }


@dataclass(frozen=True, kw_only=True)
class VarlenCase(AttentionCase):
    lengths: tuple[tuple[int, int], ...]  # Each sequence's queries and keys.
    padding: int = 0  # Tokens after the last sequence.

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        queries, keys = np.array(self.lengths, int).reshape(-1, 2).T
        arguments = self._options(rng, len(keys)) | {
            "q": self._queries(rng, queries.sum() + self.padding),
            "cu_seqlens_q": bounds(queries),
            "cu_seqlens_k": bounds(keys),
            "max_seqlen_q": int(queries.max(initial=0)) + self.spare,
            "max_seqlen_k": int(keys.max(initial=0)) + self.spare,
            "return_attn_probs": self.lse,
        }
        arguments["q"][queries.sum() :] = self.junk
        firsts = [self._first_seen(*pair) for pair in self.lengths]
        if self.page_size:
            width = -(-keys.max(initial=0) // self.page_size) + self.spare
            table, pages = self._page_table(rng, firsts, keys, width)
            shape, arguments["block_table"] = (pages, self.page_size), table
            slots = [paged_slots(row, count, *shape) for row, count in zip(table, keys, strict=True)]
        else:
            shape = (keys.sum() + self.padding,)
            slots = [start + np.arange(count) for start, count in zip(bounds(keys), keys, strict=False)]
        filled = [own[first:] for own, first in zip(slots, firsts, strict=True)]
        return arguments | {
            name: self._cache(rng, shape, filled, arguments[f"{name}_scale"]) for name in "kv"
        }
