"""Hypothesis strategies for attention cases, aimed at the edges of the kernels' tiles."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from support.attention_cases import KvcacheCase, VarlenCase
from support.attention_gradients import GradientCase
from support.draws import DTYPES, FP8_OR_NOT, LAYERS, PAGE_SIZES, SCALES, SEEDS, near, one_of
from support.kvcache import PADDING

SHORT = st.integers(0, 40) | near(16, 32, 64, 128, 192, 256) | st.integers(0, 300)
LONG = near(512, 1024, 2048) | st.integers(300, 5000)  # Long enough for the keys to be split.
QUERIES = one_of(1, 1, 1, 2, 3, 4, 5, 16, 17, 35)
WINDOW_BOUNDS = st.just(-1) | st.integers(0, 20) | near(16, 64, 128) | one_of(300, 1000, 2**31 - 1)
WINDOWS = st.just((-1, -1)) | st.tuples(WINDOW_BOUNDS, WINDOW_BOUNDS)
CUDA_HEAD_SIZES = one_of(64, 128, 256) | st.integers(1, 32).map(lambda packets: 8 * packets)
HEAD_SIZES = CUDA_HEAD_SIZES | st.integers(1, 256)

# These bound the reference's time, for one sequence.
MOST_SCORES = 400_000
MOST_CACHED_VALUES = 400_000


@st.composite
def _shared(draw, implementation, paged):
    is_cuda = implementation == "cuda"
    return {
        "dtype": draw(one_of("float16", "bfloat16") if is_cuda else DTYPES),
        "head_size": draw(CUDA_HEAD_SIZES if is_cuda else HEAD_SIZES),
        "kv_heads": draw(one_of(1, 2, 3)),
        "group": draw(one_of(1, 4, 2, 3, 7, 8, 16, 17)),
        "fp8": draw(FP8_OR_NOT),
        "scales": draw(SCALES),
        "page_size": draw(PAGE_SIZES) if paged else None,
        "spare": draw(one_of(0, 1, 2, 9)),
        "layer": draw(LAYERS),
        "softmax_scale": draw(one_of(None, None, None, 0.03, 0.2, -0.1, 0.0)),
        "causal": draw(st.booleans()),
        "window_size": draw(WINDOWS),
        "softcap": draw(one_of(0.0, 0.0, 0.0, 1.5, 30.0)),
        "alibi": draw(one_of(None, None, None, "per head", "per sequence")),
        "lse": draw(one_of(True, True, False)),
        "junk": draw(one_of(np.nan, np.nan, 40.0)),
        "seed": draw(SEEDS),
    }


def _most_keys(shared, queries):
    by_scores = MOST_SCORES // (max(queries, 1) * shared["kv_heads"] * shared["group"])
    return min(by_scores, MOST_CACHED_VALUES // (shared["kv_heads"] * shared["head_size"]))


@st.composite
def kvcache_cases(draw, implementation, paged, append, keys=SHORT | LONG, queries=QUERIES):
    shared = draw(_shared(implementation, paged))
    queries = draw(queries)
    batch = draw(one_of(1, 2, 3, 4, 7))
    keys = keys.map(lambda count: min(count, _most_keys(shared, queries)))

    lengths_as = draw(one_of("array", "array", "array", "scalar", "int", "array" if append else "absent"))
    if lengths_as == "array":
        lengths = [PADDING if draw(one_of(*range(8))) == 7 else draw(keys) for _ in range(batch)]
    else:
        length = draw(keys)
        lengths = [
            length - length % shared["page_size"] if paged and lengths_as == "absent" else length
        ] * batch

    options = {}
    if append:
        options["new_tokens"] = draw(one_of(queries, queries, queries, 1, 2, 19, 70))
        if (most_pairs := shared["head_size"] // 2) and draw(st.booleans()):
            options["rotary_pairs"] = draw(st.just(most_pairs) | st.integers(1, most_pairs))
            options["rotary_interleaved"] = draw(st.booleans())
    if not paged:
        options["batch_idx"] = draw(st.booleans())
        if draw(st.booleans()):
            options["leftpad"] = tuple(draw(st.integers(0, max(length, 0))) for length in lengths)
    return KvcacheCase(
        **shared,
        **options,
        lengths=tuple(lengths),
        lengths_as=lengths_as,
        queries=queries,
        num_splits=draw(one_of(0, 0, 0, 1, 2, 3, 7, 32, 128)),
    )


@st.composite
def tree_cases(draw, implementation, paged, append, keys=SHORT | LONG):
    case = draw(
        kvcache_cases(implementation, paged, append, keys, one_of(8, 32, 33, 64) | st.integers(1, 64))
    )
    tree = draw(one_of("arbitrary", "per sequence", "shared"))
    return replace(case, tree=tree, window_size=(-1, -1), alibi=None, rotary_pairs=0)


@st.composite
def varlen_cases(draw, implementation, paged, keys=SHORT | LONG):
    shared, lengths = draw(_shared(implementation, paged)), []
    for _ in range(draw(one_of(1, 2, 3, 4, 6))):
        queries = draw(SHORT)
        lengths.append((queries, min(draw(st.just(queries) | keys), _most_keys(shared, queries))))
    return VarlenCase(**shared, lengths=tuple(lengths), padding=draw(one_of(0, 0, 1, 5, 130)))


@st.composite
def gradient_cases(draw, implementation):
    shared = draw(_shared(implementation, paged=False))
    queries = draw(st.lists(SHORT, min_size=1, max_size=4))
    kept = (
        "dtype",
        "head_size",
        "kv_heads",
        "softmax_scale",
        "causal",
        "window_size",
        "softcap",
        "lse",
        "seed",
    )
    return GradientCase(
        tuple(queries),
        tuple(draw(st.just(count) | SHORT) for count in queries),
        **{name: shared[name] for name in kept},
        heads=shared["kv_heads"] * draw(one_of(2, 3, 1 if shared["kv_heads"] > 1 else 4)),
        alibi=shared["alibi"],
        deterministic=draw(st.booleans()),
        padding=draw(st.tuples(*[one_of(0, 1, 130)] * 3)),
    )
