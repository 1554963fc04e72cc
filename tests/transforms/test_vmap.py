"""`vmap`, against a Python loop of plain calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import CALLS, assert_same_results

import infiniops_jax as ops
from support import assert_same_bits
from support.hlo import kernel_calls, makers_of

# The rules come before the choice of a provider.
pytestmark = pytest.mark.providers("cpu", "cuda")

SIZE = 3
APPEND = "q k v k_cache v_cache cache_seqlens"
WRITE = "key value key_cache value_cache slot_mapping"
BOUNDS = "cu_seqlens_q cu_seqlens_k"

ONE_CALL = [
    ("fused_add_rms_norm", "residual"),
    ("sample", "logits temperature"),
    ("sample", "key top_p"),
    ("copy", "src"),
    ("copy", "out"),
    ("embedding", "input"),
    ("embedding", "weight"),
    ("embedding_max_norm", "input weight"),
    ("linear", "a c"),
    ("linear", "b"),
    ("batched_gemm", "a c"),
    ("batched_gemm", "a b"),
    ("rotary", "positions query key"),
    ("rotary_one_key_head", "query cos_sin_cache"),
    ("cache_write", WRITE),
    ("dense_decode", "q"),
    ("dense_decode", "q cache_seqlens cache_leftpad"),
    ("dense_decode", "k_cache v_cache alibi_slopes"),
    ("dense_append_one_kv_head", APPEND),
    ("paged_append", f"{APPEND} block_table alibi_slopes"),
    ("tree_verify", APPEND),
    ("tree_verify", f"{APPEND} tree_mask"),
    ("tree_verify", "tree_mask"),
    ("paged_tree_verify", "q"),
    ("paged_tree_verify", "q tree_mask"),
    ("paged_tree_verify", f"{APPEND} block_table"),
    ("packed_prefill", "q alibi_slopes"),
    ("packed_prefill", f"q k v {BOUNDS}"),
    ("packed_prefill", BOUNDS),
    ("paged_prefill", f"q {BOUNDS} block_table"),
    ("paged_prefill", "k v"),
    ("fused_experts", "hidden_states topk_weights topk_ids"),
    ("fused_experts", "topk_ids"),
    ("grouped_mm", "mat_a"),
]
LOOP = [
    ("fused_add_rms_norm", "weight"),
    ("linear", "a layer"),
    ("cache_write", f"{WRITE} k_scale"),
    ("dense_decode", "k_cache"),
    ("paged_append", f"{APPEND} layer"),
    ("paged_prefill", "layer"),
    ("fused_experts", "w2 layer"),
    ("grouped_mm", "mat_a offs"),
]
# An example that is not listed maps its first operand, and those that it writes.
ONE_CALL += [
    (name, " ".join(dict.fromkeys([next(iter(call.specs)), *call.written])))
    for name, call in CALLS.items()
    if name not in dict(ONE_CALL + LOOP)
    if name != "sample_one_key"  # On CPU, JAX splits a key in a loop of its own. `test_nests` has it.
]


def draw_members(name, mapped, rng, count=SIZE):
    shared = CALLS[name].draw(rng)
    drawn = (CALLS[name].draw(rng) for _ in range(count))
    return [shared | {operand: own[operand] for operand in mapped.split()} for own in drawn]


def batch_up(members, mapped, last=False):
    """The operands and their `in_axes`."""
    axes = dict.fromkeys(members[0]) | {name: members[0][name].ndim * last for name in mapped.split()}
    return {
        name: members[0][name] if axis is None else np.stack([member[name] for member in members], axis)
        for name, axis in axes.items()
    }, axes


def looped(function, members):
    each = jax.device_get(list(map(jax.jit(function), members)))
    return [np.stack(results) for results in zip(*each, strict=True)]


def check_against_a_loop(function, members, mapped, last=False):
    operands, axes = batch_up(members, mapped, last)
    lowered = jax.jit(jax.vmap(function, [axes])).lower(operands)
    assert_same_results(lowered.compile()(operands), looped(function, members))
    return lowered


@pytest.mark.parametrize(("name", "mapped"), ONE_CALL + LOOP)
def test_matches_a_loop_with_one_kernel_call(implementation, rng, name, mapped):
    members = draw_members(name, mapped, rng)
    lowered = check_against_a_loop(CALLS[name].on(implementation), members, mapped, last=True)
    calls, has_loop = kernel_calls(lowered)
    assert has_loop == ((name, mapped) in LOOP)
    assert calls == 1 or (
        implementation == "cuda" and CALLS[name].operator is ops.gemm
    )  # That may be cuBLAS.


@pytest.mark.parametrize(
    ("name", "outer", "inner"),
    [
        ("rms_norm", "weight", "input"),
        ("linear", "a", "b"),
        ("sample_one_key", "key", "logits"),
        ("rotary_one_key_head", "query", "positions"),
        ("dense_decode", "k_cache v_cache", "q cache_seqlens"),
        ("packed_prefill", "k v", f"q {BOUNDS}"),
    ],
)
def test_nests(implementation, rng, name, outer, inner):
    function = CALLS[name].on(implementation)
    rows, columns = draw_members(name, outer, rng, 2), draw_members(name, inner, rng)
    grid = [row | {key: column[key] for key in inner.split()} for row in rows for column in columns]
    (operands, outer_axes), (by_column, inner_axes) = batch_up(rows, outer), batch_up(columns, inner)
    operands |= {key: by_column[key] for key in inner.split()}
    results = jax.jit(jax.vmap(jax.vmap(function, [inner_axes]), [outer_axes]))(operands)
    assert_same_results(results, [x.reshape(2, SIZE, *x.shape[1:]) for x in looped(function, grid)])


@pytest.mark.parametrize(
    ("name", "mapped"), [("rms_norm", "input"), ("paged_prefill", "k v"), ("paged_append", "q"), LOOP[1]]
)
def test_an_empty_batch_gives_empty_results(implementation, rng, name, mapped):
    function, members = CALLS[name].on(implementation), draw_members(name, mapped, rng, 1)
    operands, axes = batch_up(members, mapped)
    empty = operands | {operand: operands[operand][:0] for operand in mapped.split()}
    results = jax.jit(jax.vmap(function, [axes]))(empty)
    assert [x.shape for x in results] == [(0, *x.shape) for x in jax.eval_shape(function, members[0])]


@pytest.mark.parametrize(
    ("name", "mapped", "cache"),
    [
        ("cache_write", "key", "key_cache"),
        ("cache_write", "key_cache slot_mapping", "value_cache"),
        ("paged_append", "q k v", "k_cache"),
        ("embedding_max_norm", "input", "weight"),
    ],
)
def test_a_batched_write_to_one_cache_raises(implementation, rng, name, mapped, cache):
    operands, axes = batch_up(draw_members(name, mapped, rng), mapped)
    with pytest.raises(ValueError, match=f"`vmap` maps .* but not `{cache}`.*Map `{cache}` too"):
        jax.eval_shape(jax.vmap(CALLS[name].on(implementation), [axes]), operands)


def test_members_may_share_one_append(implementation, rng):
    function, members = CALLS["paged_append"].on(implementation), draw_members("paged_append", "q", rng)
    operands, axes = batch_up(members, "q")
    out, *caches = looped(function, members)
    results = jax.jit(jax.vmap(function, [axes], [0, None, None]))(operands)
    assert_same_results(results, [out, *(cache[0] for cache in caches)])


@pytest.mark.parametrize(
    ("name", "mapped", "cache"),
    [
        ("dense_decode", "q cache_seqlens", "k_cache"),
        ("packed_prefill", BOUNDS, "k"),
        ("paged_prefill", "q block_table", "k"),
        ("paged_prefill", "layer", "k"),
    ],
)
def test_a_shared_cache_is_not_copied(implementation, rng, name, mapped, cache):
    operands, axes = batch_up(draw_members(name, mapped, rng), mapped)
    compiled = jax.jit(jax.vmap(CALLS[name].on(implementation), [axes])).lower(operands).compile()
    shape = operands[cache].shape
    assert not makers_of(compiled, [shape, (SIZE, *shape)])


@pytest.mark.parametrize(
    ("name", "mapped", "spoiled", "values"),
    [
        ("embedding_max_norm", "input weight", "input", [-1, 10, 0, 19, -10, 2]),
        ("rotary_one_key_head", "positions cos_sin_cache", "positions", [9, -1, 3, 2**31 - 1]),
        ("cache_write", WRITE, "slot_mapping", [-1, 20, 45, -(2**31)]),
        ("paged_append", f"{APPEND} block_table", "block_table", [[7] * 3, [-1] * 3]),
        ("dense_append_one_kv_head", APPEND, "cache_seqlens", [11, -1]),
        ("packed_prefill", f"q k v {BOUNDS}", "cu_seqlens_q", [0, 2, 11, 12]),
        ("packed_prefill", f"q k v {BOUNDS}", "cu_seqlens_k", [0, 3, 15, 2]),
        ("packed_prefill", f"q {BOUNDS}", "cu_seqlens_q", [0, 5, 6, 8]),
        ("paged_prefill", f"q {BOUNDS}", "cu_seqlens_k", [0, 3, 2**31 - 3, 2**31 - 1]),
        ("fused_experts", "topk_ids", "topk_ids", [[0, 4], [-2, 1], [3, -1]] * 2),
    ],
)
def test_a_bad_index_stays_within_its_member(implementation, rng, name, mapped, spoiled, values):
    members = draw_members(name, mapped, rng)
    if "cu_seqlens_q" in mapped:
        members[1]["cu_seqlens_q"] = np.int32([0, 2, 5, 7])
    members[1][spoiled] = np.int32(values)
    check_against_a_loop(CALLS[name].on(implementation), members, mapped)


@pytest.mark.parametrize("layer", [-1, 2])
def test_a_bad_layer_reaches_no_other_members_cache(implementation, rng, layer):
    members = [member | {"layer": np.int32(layer)} for member in draw_members("paged_append", APPEND, rng)]
    operands, axes = batch_up(members, APPEND)
    out, k_cache, _ = jax.jit(jax.vmap(CALLS["paged_append"].on(implementation), [axes]))(operands)
    assert jnp.isnan(out).all()
    assert_same_bits(k_cache, operands["k_cache"])


def test_mapped_refs_change_in_place(implementation, rng):
    call, members = CALLS["paged_append"], draw_members("paged_append", APPEND, rng)
    operands, axes = batch_up(members, APPEND)
    refs = {name: jax.new_ref(jnp.asarray(operands[name])) for name in call.written}
    compiled = jax.jit(jax.vmap(call.on(implementation), [axes])).lower(operands | refs).compile()
    results = [*compiled(operands | refs), *(ref[...] for ref in refs.values())]
    assert_same_results(results, looped(call.on(implementation), members))
    if implementation == "cpu" and jax.__version_info__ >= (0, 11):  # Before, XLA copies round a reshape.
        assert not makers_of(compiled, [operands["k_cache"].shape])


def test_members_may_write_views_of_a_mapped_ref(implementation):
    ref = jax.new_ref(jnp.zeros((2, 3)))
    fill = jax.vmap(lambda x, row: ops.copy(x, row.at[:2], implementation=implementation))
    jax.jit(fill)(jnp.array([1.0, 2.0]), ref)
    assert ref[...].tolist() == [[1, 1, 0], [2, 2, 0]]
