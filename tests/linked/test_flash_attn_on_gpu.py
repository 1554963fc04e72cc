"""The flash_attn provider against the same library called from PyTorch, and as a guest of XLA."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import infiniops_jax as ops
from infiniops_jax import providers
from support import assert_same_bits
from support.attention_cases import KvcacheCase, VarlenCase
from support.hlo import custom_calls, makers_of
from support.kvcache import check_kvcache
from support.varlen import check_varlen

pytestmark = [pytest.mark.attention, pytest.mark.providers("flash_attn")]

CACHES = ("k_cache", "v_cache")
PAGED = {"page_size": 256, "junk": 1.0}
LONG = (3000, 257, 1, 900)
PROMPTS = ((300, 300), (1, 1), (70, 900), (129, 129))
CASES = {
    "dense": KvcacheCase(lengths=LONG, group=1, dtype="float16"),
    "dense, full": KvcacheCase(
        lengths=(512, 512), lengths_as="absent", queries=128, causal=True, num_splits=1
    ),
    "dense, grouped": KvcacheCase(lengths=LONG, group=4, head_size=128, causal=True),
    "dense, one split": KvcacheCase(lengths=LONG, queries=3, leftpad=(70, 0, 1, 5), num_splits=1),
    "dense, scalar length": KvcacheCase(lengths=(700, 700), lengths_as="int", spare=0, head_size=120),
    "dense append": KvcacheCase(
        lengths=LONG, queries=2, new_tokens=2, batch_idx=True, leftpad=(9, 0, 1, 300), rotary_pairs=16
    ),
    "paged": KvcacheCase(lengths=LONG, group=4, head_size=128, **PAGED),
    "paged, window": KvcacheCase(lengths=LONG, queries=5, window_size=(300, 2), softcap=9.0, **PAGED),
    "paged, causal ALiBi": KvcacheCase(lengths=LONG, queries=4, causal=True, alibi="per sequence", **PAGED),
    "paged append": KvcacheCase(lengths=(255, 3000, 0), new_tokens=1, group=4, head_size=128, **PAGED),
    "paged append, rotary": KvcacheCase(
        lengths=(250, 1000),
        queries=9,
        new_tokens=9,
        causal=True,
        rotary_pairs=32,
        rotary_interleaved=False,
        **PAGED,
    ),
    "varlen": VarlenCase(lengths=PROMPTS, causal=True, head_size=128),
    "varlen, biases": VarlenCase(
        lengths=PROMPTS, window_size=(99, 3), softcap=9.0, alibi="per head", junk=1.0
    ),
    "varlen, causal ALiBi": VarlenCase(lengths=PROMPTS, causal=True, alibi="per head", dtype="float16"),
    "varlen, paged": VarlenCase(lengths=PROMPTS, causal=True, lse=False, **PAGED),
    "varlen decode": VarlenCase(lengths=((1, 3000), (1, 40), (1, 700)), spare=0, group=4, causal=True),
    "varlen decode, paged": VarlenCase(lengths=((1, 3000), (1, 40)), spare=0, group=4, lse=False, **PAGED),
}


def from_pytorch(name, arguments):
    """The results, in our order."""
    import flash_attn
    import torch

    def to_torch(value):
        if not isinstance(value, np.ndarray):
            return value
        data = torch.from_numpy(value.copy().view(np.uint8)).cuda()
        return data.view(getattr(torch, value.dtype.name))

    def to_numpy(tensor):
        return (
            tensor.contiguous().cpu().view(torch.uint8).numpy().view(str(tensor.dtype).removeprefix("torch."))
        )

    given = {key: to_torch(value) for key, value in arguments.items() if value is not None}
    if "rotary_cos" in given:  # It wants a row for each place in the cache.
        for key in ("rotary_cos", "rotary_sin"):
            given[key] = torch.nn.functional.pad(given[key], (0, 0, 0, 4096))
    results = getattr(flash_attn, name)(**given)
    results = list(results[:2]) if isinstance(results, tuple) else [results]
    if "k" in given and "k_cache" in given:
        results += [given[key] for key in CACHES]
    return list(map(to_numpy, results))


def operator_of(case):
    return ops.flash_attn_with_kvcache if isinstance(case, KvcacheCase) else ops.flash_attn_varlen_func


@pytest.mark.parametrize("name", CASES)
def test_the_same_bits_as_from_pytorch(run, name):
    case, arguments = CASES[name], CASES[name].arguments()
    ours = jax.tree.leaves(run(operator_of(case), **arguments))
    theirs = from_pytorch(operator_of(case).__name__, arguments)
    if case.causal and case.alibi:  # PyTorch's LSE is shifted.
        assert not np.allclose(ours.pop(1), theirs.pop(1), atol=1)
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("name", ["dense append", "paged append"])
@pytest.mark.parametrize("as_refs", [False, True], ids=["donated", "refs"])
def test_the_caches_keep_their_addresses(implementation, name, as_refs):
    arguments = CASES[name].arguments()
    others = {key: value for key, value in arguments.items() if key not in CACHES}
    caches = {key: jnp.array(arguments[key]) for key in CACHES}
    caches = jax.tree.map(jax.new_ref, caches) if as_refs else caches
    addresses = [cache.unsafe_buffer_pointer() for cache in caches.values()]
    step = jax.jit(
        lambda caches: ops.flash_attn_with_kvcache(**others, **caches, implementation=implementation),
        donate_argnums=() if as_refs else 0,
    )
    compiled = step.lower(caches).compile()
    out, lse, *after = compiled(caches)
    after = list(caches.values()) if as_refs else after
    assert [cache.unsafe_buffer_pointer() for cache in after] == addresses
    assert custom_calls(compiled) == {"infiniops_flash_attn_flash_attn_with_kvcache": 1}
    assert not makers_of(compiled, [arguments["k_cache"].shape])
    check_kvcache(jax.device_get((out, lse, *(cache[...] for cache in after))), **arguments)


@pytest.mark.parametrize("name", ["paged", "varlen"])
def test_the_work_is_on_xlas_stream(implementation, name):
    """On another stream it would start at once, and read `q` long before the products have ended."""
    case, arguments = CASES[name], CASES[name].arguments()
    attend = partial(operator_of(case), **arguments, implementation=implementation)
    identity = jnp.eye(8192, dtype="bfloat16")

    @jax.jit
    def after_slow_products(q, identity):
        product = identity
        for _ in range(30):  # Not a loop, at which the host might wait.
            product = product @ identity
        return attend(q=q * product[0, 0])

    for sign in (1, -1, 1):  # So that what the last call left in a buffer is wrong too.
        q = arguments["q"] if sign > 0 else -arguments["q"]
        results = jax.device_get(after_slow_products(q, identity))
        (check_kvcache if name == "paged" else check_varlen)(results, **arguments | {"q": q})


def test_torch_is_imported_and_set_up_by_the_first_call_that_names_it(implementation, tmp_path):
    code = """
import sys, numpy as np, infiniops_jax as ops
x = np.ones((1, 1, 1, 64), "float16")
ops.flash_attn_with_kvcache(x, x, x, implementation="xla")
assert "torch" not in sys.modules
assert (ops.flash_attn_with_kvcache(x, x, 3 * x, implementation="flash_attn") == 3).all()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_no_graph_replays_a_call(implementation):
    attend = partial(ops.flash_attn_with_kvcache, **CASES["paged"].arguments(), implementation=implementation)
    step = jax.jit(
        lambda q: attend(q=q)[0], compiler_options={"xla_gpu_graph_min_graph_size": 1}, donate_argnums=0
    )
    q = jax.block_until_ready(step(jnp.array(attend.keywords["q"])))
    before = providers.FLASH_ATTN.module.handler_calls()
    for _ in range(6):
        q = jax.block_until_ready(step(q))
    assert providers.FLASH_ATTN.module.handler_calls() == before + 6


def assert_still_works(run):
    arguments = CASES["paged append"].arguments()
    check_kvcache(run(ops.flash_attn_with_kvcache, **arguments), **arguments)


@pytest.mark.parametrize(
    ("case", "text"),
    [
        (KvcacheCase(lengths=(40,), page_size=16), "flash-attn failed: .*divisible by 256"),
        (VarlenCase(lengths=((3, 9),), dtype="float32"), "flash-attn failed: .*fp16 and bf16"),
        (KvcacheCase(lengths=(40,), fp8="float8_e5m2"), "it takes no float8_e5m2"),
        (KvcacheCase(lengths=(40,), head_size=60), "multiples of 16 bytes"),
        (VarlenCase(lengths=((3, 9),), page_size=256), "no reliable LSE"),
    ],
    ids=["page size", "float32", "fp8", "head size", "paged LSE"],
)
def test_past_the_refusals_a_call_is_a_jax_error_and_the_process_lives(run, monkeypatch, case, text):
    with monkeypatch.context() as patch:
        patch.setattr(providers.FLASH_ATTN, "refuses", lambda _: None)
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"{operator_of(case).__name__}: .*{text}"):
            run(operator_of(case), **case.arguments())
    assert_still_works(run)


def test_when_torch_has_no_room_the_error_names_the_setting(run):
    import torch

    assert_still_works(run)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        with pytest.raises(
            jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*XLA_PYTHON_CLIENT_MEM_FRACTION"
        ):
            run(
                ops.flash_attn_with_kvcache,
                **KvcacheCase(lengths=(9,) * 64, queries=64, num_splits=128).arguments(),
            )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_still_works(run)


def test_an_append_to_a_slice_leaves_the_sliced_array_alone(implementation):
    """XLA:GPU passes a contiguous slice by its address, and drops its alias."""
    arguments = CASES["paged append"].arguments()
    both = np.stack([arguments[key] for key in CACHES])
    attend = partial(ops.flash_attn_with_kvcache, **arguments, implementation=implementation)
    results, after = jax.device_get(jax.jit(lambda x: (attend(k_cache=x[0], v_cache=x[1]), x + 0))(both))
    assert_same_bits(after, both)
    check_kvcache(results, **arguments)


def test_vmap_over_shared_packed_keys(implementation):
    """Other providers reach those through pages of one token."""
    arguments = VarlenCase(lengths=((3, 9), (4, 20))).arguments()
    key_bounds = np.int32([[0, 9, 29], [5, 6, 18]])
    attend = partial(
        ops.flash_attn_varlen_func, **arguments | {"max_seqlen_k": 29}, implementation=implementation
    )
    outs, lses, _ = jax.device_get(jax.vmap(lambda bounds: attend(cu_seqlens_k=bounds))(key_bounds))
    for out, lse, bounds in zip(outs, lses, key_bounds, strict=True):
        check_varlen((out, lse, None), **arguments | {"cu_seqlens_k": bounds})


def test_more_sequences_than_its_grid_has_are_declined(run):
    q = np.zeros((65536, 1, 1, 64), "float16")
    with pytest.raises(RuntimeError, match="up to 65535 sequences and heads, got 65536"):
        run(ops.flash_attn_with_kvcache, q, q, q)
    assert not run(ops.flash_attn_with_kvcache, q[1:], q, q, num_splits=2).any()
