"""The contract of `flash_attn_with_kvcache`, for any values of its index operands."""

import numpy as np

from support.attention_rows import ExpectedRows, ScoringOptions
from support.slots import NOWHERE, ExpectedCache, paged_slots

PADDING = -1


def _rotated(tokens, cos, sin, interleaved):
    """In float32, then rounded. `tokens` is [n, heads, head_size], and the tables are [n, pairs]."""
    pairs, out = cos.shape[-1], tokens.astype(np.float32)
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    x, y = out[..., first], out[..., second]
    cos, sin = (table.astype(np.float32)[:, None] for table in (cos, sin))
    out[..., first], out[..., second] = x * cos - y * sin, y * cos + x * sin
    return out.astype(tokens.dtype)


def check_kvcache(
    results,
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    rotary_cos=None,
    rotary_sin=None,
    cache_seqlens=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    block_table=None,
    rotary_interleaved=True,
    num_splits=0,
    return_softmax_lse=False,
    layer=None,
    k_scale=None,
    v_scale=None,
    drops_whole_append=False,
    **scoring,
):
    """Assert that `results` is what the operator must return for the other arguments.

    With `drops_whole_append`, an append that meets a bad page drops its tokens for good pages too.
    """
    scoring = ScoringOptions(**scoring)
    batch, queries, heads, head_size = q.shape
    pages, page_size = k_cache.shape[-4:-2]
    capacity = page_size * (1 if block_table is None else block_table.shape[1])
    new = 0 if k is None else k.shape[1]
    lengths = np.broadcast_to(capacity if cache_seqlens is None else cache_seqlens, batch).tolist()
    queries_advance = scoring.causal or tuple(scoring.window_size) != (-1, -1)

    keys, values = ExpectedCache(k_cache, layer, k_scale), ExpectedCache(v_cache, layer, v_scale)
    multiple = 3 if scoring.alibi_slopes is None else 5
    expected = ExpectedRows((batch * queries, heads, head_size), q.dtype, multiple)
    sound = []
    for b, length in enumerate(lengths):
        if length == PADDING:
            continue
        rows = b * queries + np.arange(queries)
        pad = 0 if cache_leftpad is None else int(cache_leftpad[b])
        cache_row = b if cache_batch_idx is None else int(cache_batch_idx[b])
        q_at, k_at = length + np.arange(queries) * queries_advance, length + np.arange(new)
        if not (
            keys.has_layer
            and 0 <= pad <= length <= capacity - new
            and (block_table is not None or 0 <= cache_row < pages)
            and (rotary_cos is None or max([*q_at, *k_at]) < len(rotary_cos))
        ):
            expected.spoil(rows)
            continue
        table_row = np.array([cache_row]) if block_table is None else block_table[b]
        slots, own_q = paged_slots(table_row, length + new, pages, page_size), q[b]
        if drops_whole_append and (slots[length:] == NOWHERE).any():
            expected.spoil(rows)
            continue
        if k is not None:
            own_k = k[b]
            if rotary_cos is not None:
                own_q = _rotated(own_q, rotary_cos[q_at], rotary_sin[q_at], rotary_interleaved)
                own_k = _rotated(own_k, rotary_cos[k_at], rotary_sin[k_at], rotary_interleaved)
            keys.store(slots[length:], own_k)
            values.store(slots[length:], v[b])
        sound.append((b, rows, own_q, slots[pad:]))

    for b, rows, own_q, slots in sound:
        expected.attend(rows, own_q, keys.read(slots), values.read(slots), scoring, b)
        is_new, found = np.arange(len(slots)) >= len(slots) - new, slots != NOWHERE
        expected.may_be_nan[rows] |= (is_new & ~found).any()
        # Reading a slot that the call writes for another key is a race.
        expected.unspecified[rows] = (keys.writes[slots[found]] > is_new[found]).any()

    assert isinstance(results, tuple) == (return_softmax_lse or k is not None)
    out, *rest = results if isinstance(results, tuple) else [results]
    assert out.shape == q.shape
    lse = None
    if return_softmax_lse:
        assert rest[0].shape == (batch, heads, queries)
        lse = rest.pop(0).swapaxes(1, 2).reshape(batch * queries, heads)
    for cache, actual in zip([] if k is None else [keys, values], rest, strict=True):
        cache.check(actual)
    expected.check(out.reshape(expected.out.shape), lse)
