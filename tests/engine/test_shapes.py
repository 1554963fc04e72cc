"""The sizes that steps are padded to, how they are chosen, and how they are foreseen."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infiniops_jax.engine.request import Call, Request
from infiniops_jax.engine.shapes import Limits
from infiniops_jax.engine.sizing import StepMemory, choose_limits
from infiniops_jax.llama import LLM
from support.paper_device import paper_engine

GPU = Limits.of_cuda_kernels(16)


def run(engine, lengths, **options):
    engine.add(Call([Request([1] * prompt, new_tokens, **options) for prompt, new_tokens in lengths]))
    while engine.calls:
        engine.step()
    return [step.shape for step in engine.runner.steps]


@pytest.mark.parametrize(
    ("limits", "most"),
    [
        (Limits.of_cpu(16), 14),
        (Limits.of_accelerator(16), 24),
        (GPU, 40),
        (replace(GPU, max_rows=300, max_tokens=1000), 26),
        (replace(GPU, max_rows=1, max_tokens=1), 1),
    ],
)
def test_there_are_few_shapes_and_warming_up_knows_them_all(limits, most):
    shapes = set()
    for rows in range(1, limits.max_rows + 1):
        for tokens in [rows, *range(rows + 1, limits.max_tokens, 31), limits.max_tokens]:
            shapes.add(shape := limits.shape(rows, tokens, 1000))
            assert rows <= shape.rows <= limits.max_rows
            assert tokens <= (shape.tokens or shape.rows) <= limits.max_tokens
    assert sorted(shapes) == sorted(limits.all_shapes(1000))
    assert len(shapes) <= most


def test_the_table_has_few_widths_and_none_beyond_the_context():
    def reaches(limits):
        return sorted({16 * shape.table_width for shape in limits.all_shapes(100_000)})

    assert reaches(Limits.of_cpu(16)) == [1024, 4096, 16384, 65536, 262144]
    assert reaches(replace(GPU, max_length=20_001)) == [4096, 16384, 20_016]


def test_where_a_gpus_time_follows_the_tokens_few_are_padding():
    assert all(GPU.shape(rows, rows, 1).rows < 1.125 * rows for rows in range(256, 513))
    assert all(GPU.shape(1, tokens, 1).tokens < 1.5 * tokens for tokens in range(256, 8193))


@pytest.mark.parametrize(("longest", "sizes"), [(30, [16, 8, 4, 2]), (100, [16, 15, 14, 13, 12])])
def test_near_the_end_of_a_job_the_fine_sizes_are_skipped(longest, sizes):
    engine = paper_engine(1000, max_rows=16, least_tokens=2, pads_finely=True)
    shapes = run(engine, [(1, longest), *((1, 3 + index) for index in range(15))])
    assert [*dict.fromkeys(shape.rows for shape in shapes)][: len(sizes)] == sizes


def test_a_calls_shapes_do_not_depend_on_the_call_before():
    engine, lengths = paper_engine(1000, max_rows=16, least_tokens=2, pads_finely=True), [(1, 5)] * 11
    first = run(engine, lengths)
    run(engine, [(1, 2)])
    engine.runner.steps.clear()
    assert run(engine, lengths) == first


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=True))
def test_the_first_step_foresees_exactly_the_shapes_of_a_call_with_known_lengths(random):
    rows, most_new = random.choice([3, 8, 20]), random.choice([1, 4, 80])
    engine = paper_engine(
        10**4,
        prefix_caching=False,
        max_rows=rows,
        max_tokens=random.choice([20, 64, 100]),
        pads_finely=random.random() < 0.8,
        compiles_ahead=True,
    )
    count = random.randint(1, 2 * rows)
    shapes = run(engine, [(random.randint(1, 30), random.randint(1, most_new)) for _ in range(count)])
    first, *_, last = engine.runner.expected
    assert [*dict.fromkeys(kind.shape for kind in first)] == [*dict.fromkeys(shapes)]
    assert last == []  # An idle engine begins no compile.


def test_requests_that_may_end_early_or_arrive_later_bring_the_next_sizes():
    def expected_rows(calls, **options):
        engine = paper_engine(1000, max_rows=16, compiles_ahead=True)
        for _ in range(calls):
            engine.add(Call([Request([1, 2], 9, **options) for _ in range(8 // calls)]))
        engine.step()
        return {kind.shape.rows for kind in engine.runner.expected[0] if not kind.shape.tokens}

    assert expected_rows(1) == {8}
    assert expected_rows(1, end_tokens=frozenset([0])) == {2, 4, 8}
    assert expected_rows(2) == {2, 4, 8, 16}


@pytest.mark.parametrize(
    ("free_gb", "pool_gb", "asked", "chosen"),
    [
        (80, None, (None, None), (512, 8192)),
        (10, None, (None, None), (512, 4096)),
        (5, None, (None, None), (256, 2048)),
        (2, None, (None, None), (128, 2048)),
        (0, None, (None, None), (32, 2048)),
        (80, 78, (None, None), (512, 4096)),
        (80, None, (None, 100), (100, 100)),
        (80, None, (9000, None), (9000, 9000)),
        (10, None, (64, 16384), (64, 16384)),
    ],
)
def test_the_defaults_shrink_to_fit_and_give_way_to_the_options(free_gb, pool_gb, asked, chosen):
    memory = StepMemory(token_bytes=230_000, logit_bytes=500_000, free_bytes=free_gb * 10**9)
    limits = choose_limits(GPU, *asked, memory, pool_gb and pool_gb * 10**9)
    assert (limits.max_rows, limits.max_tokens) == chosen


def test_the_default_pool_leaves_room_for_the_samplers_tables(checkpoint, monkeypatch):
    reserved = []
    monkeypatch.setattr(
        "infiniops_jax.engine.kv_cache.pool_tokens", lambda *all: reserved.append(all[-1]) or 64
    )
    llm = LLM(checkpoint)
    assert reserved[0] >= 3 * 4 * llm.max_num_seqs * llm.model.vocab_size
