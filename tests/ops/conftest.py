import pytest

from infiniops_jax import flash_attn_varlen_func, flash_attn_with_kvcache
from support.attention_cases import KvcacheCase, VarlenCase


@pytest.fixture
def run_and_check(run, limits):
    def call(case, **changes):
        operator, check = {
            KvcacheCase: (flash_attn_with_kvcache, limits.check_kvcache),
            VarlenCase: (flash_attn_varlen_func, limits.check_varlen),
        }[type(case)]
        arguments = limits.fit(case).arguments() | changes
        results = run(operator, **arguments)
        check(results, **arguments)
        return results

    return call
