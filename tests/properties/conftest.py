"""Runs hypothesis with fixed seeds. INFINIOPS_TEST_ROUNDS=N repeats each test under N of them."""

import itertools
import os
import time
import zlib

import hypothesis
import pytest
from hypothesis import HealthCheck, Phase

ROUNDS = int(os.environ.get("INFINIOPS_TEST_ROUNDS", 1))
# Hypothesis follows a fresh draw with several near copies. Every example that runs must compile, so
# only one draw in this many is run.
STRIDE = 5
# For the same reason, a full shrink would take minutes.
SHRINK_SECONDS = 15
# The xla provider compiles far more than one custom call, so it runs this fraction of the examples.
XLA_FRACTION = 0.1


@pytest.fixture(params=range(ROUNDS), ids="round{}".format)
def for_all(request, implementation):
    """`for_all(strategy, examples)` runs the function that it decorates on that many draws."""

    def explore(strategy, examples):
        settings = hypothesis.settings(
            max_examples=STRIDE * (round(examples * XLA_FRACTION) if implementation == "xla" else examples),
            database=None,
            derandomize=False,  # The seed does that, and differs from round to round.
            deadline=None,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        seed = hypothesis.seed(zlib.crc32(request.node.name.encode()))
        return lambda check: seed(settings(hypothesis.given(strategy)(_rationed(check))))()

    return explore


def _rationed(check):
    draws, failed_at = itertools.count(1), {}

    def is_worth_running(case):
        if not failed_at:
            return next(draws) % STRIDE == 0
        return repr(case) in failed_at or time.monotonic() < min(failed_at.values()) + SHRINK_SECONDS

    def example(case):
        if is_worth_running(case):
            try:
                check(case)
            except Exception:
                failed_at.setdefault(repr(case), time.monotonic())
                raise

    return example
