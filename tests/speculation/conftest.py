from dataclasses import replace

import pytest

from infiniops_jax.engine.shapes import Limits


@pytest.fixture
def pipelined_with_few_shapes(monkeypatch):
    """A CPU gets as many steps in flight as a GPU. Decode steps have one size, to compile less."""
    of_cpu = Limits.of_cpu
    changes = {"steps_in_flight": 6, "steps_per_report": 4, "awaits_prompts": False}
    monkeypatch.setattr(Limits, "of_cpu", lambda page_size: replace(of_cpu(page_size), **changes))
    monkeypatch.setattr(Limits, "row_sizes", property(lambda limits: [limits.max_rows]))
