"""The contract of `flash_attn_varlen_func`, for any values of its index operands."""

import numpy as np

from support.attention_rows import ExpectedRows, ScoringOptions
from support.slots import ExpectedCache, paged_slots


def check_varlen(
    results,
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    return_attn_probs=False,
    block_table=None,
    layer=None,
    k_scale=None,
    v_scale=None,
    **scoring,
):
    """Assert that `results` is what the operator must return for the other arguments."""
    scoring, expected = ScoringOptions(**scoring), ExpectedRows(q.shape, q.dtype, multiple=2)
    keys, values = ExpectedCache(k, layer, k_scale), ExpectedCache(v, layer, v_scale)
    is_paged = block_table is not None
    most_keys = min(max_seqlen_k, block_table.shape[1] * k.shape[-3]) if is_paged else max_seqlen_k
    next_row = 0
    for b in range(len(cu_seqlens_q) - 1):
        (first_query, end_query), (first_key, end_key) = (
            bounds[b : b + 2].tolist() for bounds in (cu_seqlens_q, cu_seqlens_k)
        )
        if not (
            next_row == first_query <= end_query <= len(q)
            and 0 <= first_key <= end_key
            and (is_paged or end_key <= k.shape[-3])
        ):
            expected.spoil(slice(next_row, None))
            break
        rows, count, next_row = np.arange(first_query, end_query), end_key - first_key, end_query
        if len(rows) > max_seqlen_q or count > most_keys or not keys.has_layer:
            expected.spoil(rows)
            continue
        slots = (
            paged_slots(block_table[b], count, *k.shape[-4:-2]) if is_paged else np.arange(first_key, end_key)
        )
        expected.attend(rows, q[rows], keys.read(slots), values.read(slots), scoring, b)

    if return_attn_probs:
        out, lse, probabilities = results
        assert probabilities is None
        expected.check(out, lse.T)
    else:
        expected.check(results)
