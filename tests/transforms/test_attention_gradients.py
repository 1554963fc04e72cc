"""Attention's backward operator under JAX's transformations, against the NumPy reference."""

import re
from collections import Counter
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import CALLS
from jax.sharding import PartitionSpec as P
from test_sharding import AUTO, EXPLICIT, MIXED, assert_sharded_as, make_mesh, on_cpu, place

import infiniops_jax as ops
from support import assert_close_to_plain
from support.attention_gradients import GradientCase, as_batch, as_packed, gradients_of
from support.hlo import collectives, kernel_calls, runs_of

pytestmark = pytest.mark.providers("cpu", "cuda")

PACKED = GradientCase(
    (5, 0, 9), (7, 2, 6), "float16", head_size=8, causal=True, alibi="per sequence", lse=True
)
DENSE = replace(PACKED, queries=(6, 6), keys=(9, 9), padding=(0, 0, 0))
each_form = pytest.mark.parametrize("case", [PACKED, DENSE], ids=["packed", "dense"])
ON_ROWS = ("q", "k", "v", "dout", "dlse")


def is_dense(case):
    return not any(case.padding)


def parts(case, implementation):
    """The forward call as a function of its arrays, those arrays, and the cotangents."""
    arguments = as_batch(case) if is_dense(case) else case.arguments()
    cotangents = {name: arguments.pop(name) for name in ("dout", "dlse")}
    arrays = {name: arguments.pop(name) for name, x in list(arguments.items()) if isinstance(x, np.ndarray)}
    operator = ops.flash_attn_func if is_dense(case) else ops.flash_attn_varlen_func

    def forward(arrays):
        return operator(**arrays, **arguments, return_attn_probs=True, implementation=implementation)[:2]

    return forward, arrays, cotangents


def backward(forward):
    """From all the arrays of a case to its three gradients."""

    def gradients(arrays):
        rest = {name: x for name, x in arrays.items() if name not in ON_ROWS}
        call = lambda q, k, v, **_: forward(rest | {"q": q, "k": k, "v": v})  # noqa: E731
        return gradients_of(call, *(arrays[name] for name in ON_ROWS))

    return gradients


def check(case, gradients):
    case.check(as_packed(gradients) if is_dense(case) else jax.device_get(gradients))


def in_scan(forward):
    def scanned(arrays):
        stacked = {name: arrays[name][None] for name in "qk"}  # The rest are the loop's constants.
        results = jax.lax.scan(lambda _, own: (None, forward(arrays | own)), None, stacked)[1]
        return tuple(each[0] for each in results)

    return scanned


def through_refs(forward):
    return lambda arrays: forward(arrays | {name: jax.new_ref(arrays[name]) for name in "qkv"})


def as_one_member(forward):
    return lambda arrays: tuple(
        each[0] for each in jax.vmap(forward)(jax.tree.map(lambda x: x[None], arrays))
    )


def keeping_attention(forward):
    return jax.checkpoint(forward, policy=jax.checkpoint_policies.save_only_these_names("flash_attn"))


# Each transformation of the forward call, and how often the forward kernel then runs.
AROUND = {
    "jit": (jax.jit, 1),
    "scan": (in_scan, 1),
    "checkpoint": (jax.checkpoint, 2),
    "checkpoint by name": (keeping_attention, 1),
    "checkpoint of vmap by name": (lambda forward: keeping_attention(as_one_member(forward)), 1),
    "fuse": (ops.fuse, 1),
    "jit of fuse": (lambda forward: jax.jit(ops.fuse(forward)), 1),
    "refs": (through_refs, 1),
}


@each_form
@pytest.mark.parametrize("name", AROUND)
def test_gradients_pass_through(implementation, case, name):
    (forward, arrays, cotangents), (transform, forward_calls) = parts(case, implementation), AROUND[name]
    forward, arrays = transform(forward), arrays | cotangents

    def both(arrays):
        rest = {name: x for name, x in arrays.items() if name not in cotangents}
        results, pull_back = jax.vjp(lambda x: forward(rest | x), {name: arrays[name] for name in "qkv"})
        return results, pull_back((arrays["dout"], arrays["dlse"]))[0]

    check(case, [*map(jax.jit(both)(arrays)[1].get, "qkv")])
    # Counted in the jaxpr, since XLA on CPU merges a checkpoint's two forward calls.
    calls = re.findall(r"= infiniops_flash_attn_\w*?(func|backward)\[", str(jax.make_jaxpr(both)(arrays)))
    assert Counter(calls) == {"func": forward_calls, "backward": 1}


@each_form
def test_outside_jit(implementation, case):
    forward, arrays, cotangents = parts(case, implementation)
    check(case, backward(forward)(arrays | cotangents))


@each_form
def test_in_x64_mode(implementation, case):
    forward, arrays, cotangents = parts(case, implementation)
    stacked = jax.tree.map(lambda x: x[None], arrays | cotangents)
    with jax.enable_x64():
        check(case, [each[0] for each in jax.jit(backward(jax.vmap(forward)))(stacked)])


@each_form
def test_both_passes_join_a_run_and_read_views(implementation, case):
    forward, arrays, cotangents = parts(case, implementation)

    def attend(wide, arrays):
        wide = ops.copy(wide, wide, implementation=implementation)
        return backward(forward)(arrays | dict(zip(("q", "dout"), jnp.split(wide, 2, -2), strict=True)))

    arguments = np.concatenate([arrays["q"], cotangents["dout"]], -2), arrays | cotangents
    lowered = jax.jit(ops.fuse(attend)).lower(*arguments)
    steps = [step.operator for run in runs_of(lowered) for step in run]
    assert steps == ["copy", "flash_attn_varlen_func", "flash_attn_backward"]
    check(case, lowered.compile()(*arguments))


def test_flash_attn_func_does_not_end_a_run(implementation, normal):
    def block(x, w):
        q, k, v = jnp.split(ops.gemm(x, w, trans_b=True).reshape(2, 4, 8, 8), (4, 6), 2)
        return ops.rms_norm(ops.flash_attn_func(q, k, v, causal=True).reshape(8, 32), None)

    x, w = normal("float16", 8, 32), normal("float16", 64, 32) / 8
    lowered = jax.jit(ops.fuse(block)).lower(x, w)
    (run,) = runs_of(lowered)
    assert [step.operator for step in run] == ["gemm", "flash_attn_varlen_func", "rms_norm"]
    assert_close_to_plain(lowered.compile()(x, w), jax.jit(block)(x, w), implementation)


BOUNDS = "cu_seqlens_q cu_seqlens_k"
MAPPED = [
    (PACKED, f"q k v alibi_slopes {BOUNDS}"),
    (PACKED, "q k v"),
    (PACKED, "q alibi_slopes"),
    (PACKED, f"q {BOUNDS}"),
    (PACKED, "k"),
    (PACKED, ""),
    (DENSE, "q k v alibi_slopes"),
    (DENSE, "q"),
    (DENSE, "v"),
    (DENSE, ""),
]


@pytest.mark.parametrize(
    ("case", "mapped"), MAPPED, ids=lambda x: x if isinstance(x, str) else f"dense={is_dense(x)}"
)
def test_vmap_inside_and_outside(implementation, case, mapped):
    """Against a loop of plain calls. The members' padding differs, and is longer than any sequence."""
    cases = [replace(case, seed=seed, junk=1.0 if mapped != MAPPED[0][1] else np.nan) for seed in range(3)]
    if not is_dense(case):
        cases = [replace(each, padding=(12, 2, 12)) for each in cases]
    if BOUNDS in mapped:
        cases[1] = replace(cases[1], queries=(9, 1, 1), keys=(3, 7, 1), padding=(15, 6, 12))
    forward, shared, cotangents = parts(cases[0], implementation)
    names = [*mapped.split(), *cotangents]
    drawn = (parts(each, implementation) for each in cases)
    members = [shared | {name: (arrays | own)[name] for name in names} for _, arrays, own in drawn]
    stacked = shared | {name: np.stack([member[name] for member in members]) for name in names}
    axes = {name: 0 if name in names else None for name in stacked}
    expected = [np.stack(each) for each in zip(*map(jax.jit(backward(forward)), members), strict=True)]

    def assert_close(found, wanted):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2**-9 * float(abs(wanted).max()))

    outside = jax.jit(jax.vmap(backward(forward), (axes,))).lower(stacked)
    for found, wanted in zip(outside.compile()(stacked), expected, strict=True):
        assert_close(found, wanted)
    inner = jax.vmap(forward, ({name: axes[name] for name in shared},), axis_size=len(cases))
    inside = jax.jit(backward(inner)).lower(stacked)
    for name, found, wanted in zip("qkv", inside.compile()(stacked), expected, strict=True):
        assert_close(found, wanted if name in names else wanted.sum(0, np.float32))
    if mapped != "k":  # Whose forward pass is a loop.
        assert kernel_calls(outside) == kernel_calls(inside) == (2, False)


def test_a_member_s_bad_bounds_spoil_only_its_own_gradients(implementation):
    forward, arrays, cotangents = parts(PACKED, implementation)
    stacked = jax.tree.map(lambda x: np.stack([x] * 3), arrays | cotangents)
    stacked["cu_seqlens_q"][0, 0], stacked["cu_seqlens_k"][1, 2] = 1, 99
    members = zip(*jax.device_get(jax.jit(backward(jax.vmap(forward)))(stacked)), strict=True)
    for gradients, (queries, keys) in zip(members, [(0, 0), (5, 9), (99, 99)], strict=True):
        PACKED.check(gradients, slice(queries, None), slice(keys, None))


def specs_of(case, arrays):
    """Over heads, and for a dense case over the batch too. One KV head is replicated."""
    batch = ("data",) if is_dense(case) else ()
    tokens = P(*batch, None, "model")
    specs = {
        "q": tokens,
        "dout": tokens,
        "dlse": P(*batch, "model"),
        "alibi_slopes": P(*batch or [None], "model"),
    }
    specs |= dict.fromkeys("kv", tokens if case.kv_heads > 1 else P(*batch))
    return {name: specs.get(name, P()) for name in arrays}


@on_cpu
@each_form
@pytest.mark.parametrize("kv_heads", [2, 1])
@pytest.mark.parametrize("how", ["auto", "explicit", "mixed", "shard_map", "fuse in shard_map", "vmap"])
def test_sharded_gradients_move_nothing_but_the_sum_for_a_shared_kv_head(implementation, case, kv_heads, how):
    case = replace(case, kv_heads=kv_heads)
    forward, arrays, cotangents = parts(case, implementation)
    mesh, specs = (
        make_mesh({"auto": AUTO, "mixed": MIXED}.get(how, EXPLICIT)),
        specs_of(case, arrays | cotangents),
    )
    if "shard_map" in how:
        forward = jax.shard_map(
            ops.fuse(forward) if "fuse" in how else forward,
            mesh=mesh,
            in_specs=({name: specs[name] for name in arrays},),
            out_specs=(specs["dout"], specs["dlse"]),
        )
    if how == "vmap":
        forward = as_one_member(forward)
    placed = place(arrays | cotangents, specs, mesh)
    with jax.set_mesh(mesh):
        compiled = jax.jit(backward(forward)).lower(placed).compile()
    gradients = compiled(placed)
    check(case, gradients)
    assert_sharded_as(gradients, [specs[name] for name in "qkv"], mesh)
    assert {kind for kind, _ in collectives(compiled)} == ({"all-reduce"} if kv_heads == 1 else set())


@on_cpu
@each_form
@pytest.mark.parametrize("kinds", [AUTO, EXPLICIT], ids=["auto", "explicit"])
def test_gradients_of_operands_whose_shardings_disagree(implementation, case, kinds):
    case = replace(case, padding=(0, 0, 0) if is_dense(case) else (2, 2, 5))
    forward, arrays, cotangents = parts(case, implementation)
    mesh = make_mesh(kinds)
    specs = dict.fromkeys(arrays, P()) | {"q": P("data", "model"), "v": P("model")}

    def loss(moving):
        out, lse = forward(placed | moving)
        return (out * cotangents["dout"]).sum(dtype="float32") + (lse * cotangents["dlse"]).sum()

    placed = place(arrays, specs, mesh)
    with jax.set_mesh(mesh):
        gradients = jax.jit(jax.grad(loss))({name: placed[name] for name in "qkv"})
    check(case, [gradients[name] for name in "qkv"])


@pytest.mark.providers("xla")
def test_the_definition_s_gradients_shard_over_the_batch_too(implementation):
    forward, arrays, cotangents = parts(DENSE, implementation)
    mesh = make_mesh(AUTO)
    placed = place(arrays | cotangents, specs_of(DENSE, arrays | cotangents), mesh)
    compiled = jax.jit(backward(forward)).lower(placed).compile()
    check(DENSE, compiled(placed))
    assert not collectives(compiled)


def of_one(name, operand, implementation, rng):
    """The sum of an example's output as a function of one operand, and that operand."""
    operands, call = CALLS[name].draw(rng), CALLS[name].on(implementation)
    return lambda x: call(operands | {operand: x})[0].sum(), operands[operand]


FORWARD_MODE = "its kernels have reverse mode only"
SECOND_ORDER = "attention's kernels have first derivatives only"
REFUSED = {
    "jvp": ("q", lambda f: lambda x: jax.jvp(f, [x], [x]), FORWARD_MODE),
    "jvp under jit": ("q", lambda f: jax.jit(lambda x: jax.jvp(f, [x], [x])), FORWARD_MODE),
    "jacfwd": ("k", jax.jacfwd, FORWARD_MODE),
    "hessian": ("v", jax.hessian, f"({SECOND_ORDER}|{FORWARD_MODE})"),
    "grad of grad": ("q", lambda f: jax.grad(lambda x: jax.grad(f)(x).sum()), SECOND_ORDER),
    "slopes": ("alibi_slopes", jax.grad, "its backward kernels give .* got one asked of `alibi_slopes`"),
}


@pytest.mark.parametrize("example", ["packed_prefill", "batched_prefill"])
@pytest.mark.parametrize("name", REFUSED)
def test_what_the_kernels_cannot_do_is_an_error(implementation, rng, example, name):
    operand, transform, message = REFUSED[name]
    function, x = of_one(example, operand, implementation, rng)
    with pytest.raises(ValueError, match=rf'^flash_attn_\w+: {message}.* Pass `implementation="xla"`'):
        transform(function)(x)


def test_paged_and_fp8_keys_have_no_backward_kernels(implementation, rng):
    function, q = of_one("windowed_prefill", "q", implementation, rng)
    with pytest.raises(ValueError, match=r"take packed keys, got a `block_table`\. Pass"):
        jax.grad(function)(q)
    operands = CALLS["packed_prefill"].draw(rng)
    operands |= {name: operands[name].astype(jnp.float8_e4m3fn) for name in "kv"}
    call = CALLS["packed_prefill"].on(implementation)
    with pytest.raises(ValueError, match=r"in the dtype of `q`, got float8_e4m3fn\. Pass"):
        jax.grad(lambda scale: call(operands | {"k_scale": scale})[0].sum())(jnp.ones(2))
