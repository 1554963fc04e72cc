"""What the flash_attn provider says on any machine, whether or not it was built."""

import jax
import numpy as np
import pytest

from infiniops_jax import flash_attn_varlen_func, flash_attn_with_kvcache
from infiniops_jax.providers.flash_attn import METADATA
from infiniops_jax.providers.linked import build
from support.attention_cases import KvcacheCase, VarlenCase
from support.libraries import CHANGED_VARLEN, add_distribution, add_flash_attn, compile_library

PACKED = {"lengths": ((2, 5),), "lse": False}


def trace(case, **changes):
    operator = flash_attn_with_kvcache if isinstance(case, KvcacheCase) else flash_attn_varlen_func
    return jax.make_jaxpr(lambda: operator(**case.arguments() | changes, implementation="flash_attn"))()


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (KvcacheCase(lengths=(5,), page_size=128), "its pages hold a multiple of 256 tokens, got 128"),
        (VarlenCase(**PACKED, page_size=257), "its pages hold a multiple of 256 tokens, got 257"),
        (KvcacheCase(lengths=(5,), dtype="float32"), "it takes float16 and bfloat16, got float32"),
        (VarlenCase(**PACKED, fp8="float8_e5m2"), "it takes float16 and bfloat16, got float8_e5m2"),
        (KvcacheCase(lengths=(5,), head_size=60), "its head sizes are multiples of 8, got 60"),
        (VarlenCase(lengths=((2, 5),), page_size=256), "its LSE is unreliable with `block_table`"),
        (KvcacheCase(lengths=(5,), new_tokens=1, rotary_pairs=12), "`rotary_cos` must have a multiple of 8"),
        (KvcacheCase(lengths=(5,), new_tokens=0, rotary_pairs=8), "it rotates queries only together"),
        (KvcacheCase(lengths=(5,), queries=2, tree="shared"), "it has no `tree_mask`"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_what_it_cannot_do_right_is_refused_at_trace_time(case, reason):
    with pytest.raises(RuntimeError, match=f"the flash_attn provider cannot run this call: {reason}"):
        trace(case)


def test_the_nearest_calls_are_traced():
    assert trace(
        KvcacheCase(lengths=(5,), page_size=512, new_tokens=1, rotary_pairs=8), k_scale=np.float32(2)
    )
    assert trace(VarlenCase(**PACKED, page_size=256, head_size=8))


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """The build's question, in an environment with a torch and a flash-attn whose varlen has changed."""
    site = add_flash_attn(tmp_path / "site", CHANGED_VARLEN)
    add_distribution(site, "torch", "2.0")
    compile_library(site / "torch/lib/libc10_cuda.so", "")
    monkeypatch.setattr(build, "_search_path", lambda: [str(site)])
    return lambda *pruned: build.configure(METADATA, tmp_path / "record.json", list(pruned))


def test_the_build_goes_on_without_a_changed_function(configure):
    report = configure()
    assert report["resolved"] == "flash_attn_with_kvcache in flash-attn 2.8.3, on torch 2.0"
    assert report["warning"].startswith("flash_attn_varlen_func cannot run: ")


def test_the_build_resolves_only_what_it_keeps(configure):
    assert configure("flash_attn_varlen_func")["warning"] == ""
    assert "has changed the signature" in configure("flash_attn_with_kvcache")["error"]
    assert configure("flash_attn_varlen_func", "flash_attn_with_kvcache") == {}
