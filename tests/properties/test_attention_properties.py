"""Attention on drawn shapes, dtypes and options, against float64."""

from functools import partial

import pytest

from infiniops_jax import flash_attn_varlen_func, flash_attn_with_kvcache
from support.attention_draws import gradient_cases, kvcache_cases, tree_cases, varlen_cases
from support.attention_gradients import gradients_of

pytestmark = pytest.mark.attention


@pytest.mark.parametrize("append", [False, True], ids=["read", "append"])
@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
def test_kvcache(for_all, run, implementation, limits, paged, append):
    @for_all(kvcache_cases(implementation, paged, append), examples=20)
    def _(case):
        arguments = limits.fit(case).arguments()
        limits.check_kvcache(run(flash_attn_with_kvcache, **arguments), **arguments)


@pytest.mark.providers("cpu", "cuda", "xla")
@pytest.mark.parametrize("append", [False, True], ids=["read", "append"])
@pytest.mark.parametrize("paged", [False, True], ids=["dense", "paged"])
def test_tree_mask(for_all, run, implementation, limits, paged, append):
    @for_all(tree_cases(implementation, paged, append), examples=10)
    def _(case):
        arguments = case.arguments()
        limits.check_kvcache(run(flash_attn_with_kvcache, **arguments), **arguments)


@pytest.mark.parametrize("paged", [False, True], ids=["packed", "paged"])
def test_varlen(for_all, run, implementation, limits, paged):
    @for_all(varlen_cases(implementation, paged), examples=20)
    def _(case):
        arguments = limits.fit(case).arguments()
        limits.check_varlen(run(flash_attn_varlen_func, **arguments), **arguments)


def test_gradients(for_all, run, implementation, limits):
    @for_all(gradient_cases(implementation), examples=20)
    def _(case):
        case = limits.fit_gradients(case)
        case.check(run(partial(gradients_of, flash_attn_varlen_func), **case.arguments()))
