"""Any int32 in any index operand spoils its own rows at most, and changes no other slot.

The lanes `sanitize` and `gpu-sanitize` run these, to show that nothing is touched out of bounds.
"""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import infiniops_jax as ops
from support import experts
from support import indexed_cases as cases
from support.attention_draws import SHORT, kvcache_cases, varlen_cases
from support.draws import DAMAGES, SEEDS, damaged, normal, one_of

pytestmark = pytest.mark.arbitrary_indices

KEYS = SHORT | st.integers(300, 900)


@pytest.mark.attention
@pytest.mark.parametrize("append", [False, True], ids=["read", "append"])
@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
def test_kvcache(for_all, run, implementation, limits, paged, append):
    @for_all(st.tuples(DAMAGES, kvcache_cases(implementation, paged, append, KEYS)), examples=20)
    def _(drawn):
        damages, case = drawn[0], limits.fit(drawn[1])
        arguments = case.arguments()
        pages, page_size = arguments["k_cache"].shape[-4:-2]
        capacity = page_size * (arguments["block_table"].shape[1] if paged else 1)
        arguments = damaged(
            arguments,
            damages,
            cache_seqlens=[capacity - (case.new_tokens or 0), max(case.lengths)],
            block_table=[pages],
            cache_batch_idx=[pages],
            cache_leftpad=[max(case.lengths), min(case.lengths)],
            layer=[len(arguments["k_cache"])],
        )
        limits.check_kvcache(run(ops.flash_attn_with_kvcache, **arguments), **arguments)


@pytest.mark.attention
@pytest.mark.parametrize("paged", [False, True], ids=["packed", "paged"])
def test_varlen(for_all, run, implementation, limits, paged):
    @for_all(st.tuples(DAMAGES, varlen_cases(implementation, paged, KEYS)), examples=20)
    def _(drawn):
        damages, case = drawn[0], limits.fit(drawn[1])
        arguments = case.arguments()
        k, total_keys = arguments["k"], int(arguments["cu_seqlens_k"][-1])
        arguments = damaged(
            arguments,
            damages,
            block_table=[k.shape[-4] if paged else 0],
            cu_seqlens_k=[total_keys, total_keys + case.page_size if paged else k.shape[-3]],
            cu_seqlens_q=[len(arguments["q"])],
            layer=[len(k)],
        )
        limits.check_varlen(run(ops.flash_attn_varlen_func, **arguments), **arguments)


def test_embedding(for_all, run):
    @for_all(st.tuples(DAMAGES, cases.EMBEDDINGS), examples=20)
    def _(drawn):
        damages, case = drawn
        arguments = damaged(cases.embedding_arguments(**case), damages, input=[case["vocabulary"]])
        cases.check_embedding(run(ops.embedding, **arguments), **arguments)


def test_rotary_embedding(for_all, run):
    @for_all(st.tuples(DAMAGES, cases.rotaries()), examples=20)
    def _(drawn):
        damages, case = drawn
        arguments = cases.rotary_arguments(**case)
        arguments = damaged(arguments, damages, positions=[len(arguments["cos_sin_cache"])])
        cases.check_rotary(run(ops.rotary_embedding, **arguments), **arguments)


def test_reshape_and_cache_flash(for_all, run):
    @for_all(st.tuples(DAMAGES, cases.CACHE_WRITES), examples=20)
    def _(drawn):
        damages, case = drawn
        arguments = cases.cache_write_arguments(**case)
        cache = arguments["key_cache"]
        slots = cache.shape[-4] * cache.shape[-3]
        arguments = damaged(arguments, damages, slot_mapping=[slots], layer=[len(cache)])
        cases.check_cache_write(run(ops.reshape_and_cache_flash, **arguments), **arguments)


def test_gemm(for_all, run):
    @for_all(st.tuples(DAMAGES, cases.GEMMS.map(lambda case: case | {"layer": 1})), examples=15)
    def _(drawn):
        damages, case = drawn
        arguments = cases.gemm_arguments(**case)
        arguments = damaged(arguments, damages[:1], layer=[len(arguments["b"])])
        cases.check_gemm(run(ops.gemm, **arguments), **arguments)


@pytest.mark.providers("cpu", "cuda")  # The tests in tests/ops give the definitions bad indices too.
def test_fused_experts(for_all, implementation):
    call = jax.jit(partial(ops.fused_experts, implementation=implementation))

    @for_all(st.tuples(DAMAGES, SEEDS, one_of(1, 20, 300)), examples=20)
    def _(drawn):
        damages, seed, tokens = drawn
        rng = np.random.default_rng(seed)
        x, weights = normal(rng, "float16", tokens, 72), normal(rng, "float32", tokens, 3)
        w1, w2 = experts.expert_weights(rng, "float16", 5, 72, 24, 2)
        indices = {"topk_ids": rng.integers(5, size=(tokens, 3), dtype=np.int32), "layer": np.int32(1)}
        ids, layer = damaged(indices, damages, topk_ids=[5], layer=[2]).values()
        out = call(x, w1, w2, weights, ids, layer=layer)
        if 0 <= layer < 2:
            experts.assert_mixed(out, x, w1[layer], w2[layer], weights, ids)
        else:
            assert np.isnan(out).all()


@pytest.mark.providers("cpu", "cuda")
def test_grouped_mm(for_all, implementation):
    call = jax.jit(partial(ops.grouped_mm, implementation=implementation), static_argnames="trans_b")

    @for_all(st.tuples(DAMAGES, SEEDS, one_of(9, 600), st.booleans()), examples=20)
    def _(drawn):
        damages, seed, rows, trans_b = drawn
        rng = np.random.default_rng(seed)
        a, b = normal(rng, "bfloat16", rows, 72), normal(rng, "bfloat16", 5, 72, 72)
        (offs,) = damaged({"offs": experts.group_ends(rng, rows, 5)["random"]}, damages, offs=[rows]).values()
        experts.assert_grouped(call(a, b, offs=offs, trans_b=trans_b), a, b, offs, trans_b)
