"""The scheduler and the policy of an engine that speculates, on a device with no model."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infiniops_jax.engine.request import Request
from support.paper_calls import add, finish, serve, serve_any_calls
from support.paper_drafts import DRAFTERS, paper_drafting_engine


def always(_):
    return True


def never(_):
    return False


def drafts_of(engine):
    return [step.kind.drafts for step in engine.runner.steps if not step.shape.tokens]


@pytest.mark.parametrize("method", DRAFTERS)
@settings(max_examples=80, derandomize=True, deadline=None)
@given(random=st.randoms(use_true_random=True))
def test_any_calls_get_what_they_get_without_drafts_and_every_draft_has_its_keys(method, random):
    page_size, pages, share = random.choice([2, 4, 16]), random.randint(2, 24), random.choice([0, 3, 8, 10])
    engine = paper_drafting_engine(
        method,
        pages,
        is_right=lambda checksum: checksum % 10 < share,
        adaptive=random.random() < 0.6,
        least_pages=random.randint(1, pages),
        prefix_caching=random.random() < 0.8,
        max_drafts=random.choice([1, 3, 7]),
        page_size=page_size,
        max_rows=random.choice([1, 2, 7, 8]),
        max_tokens=random.choice([8, 16, 21, 64]),
        least_tokens=2,
        least_reach=random.choice([4, 1024]),
        steps_in_flight=random.randint(1, 6),
        awaits_prompts=random.random() < 0.3,
        pads_finely=random.random() < 0.5,
        compiles_ahead=True,
    )
    serve_any_calls(engine, random, page_size * pages)


@pytest.mark.parametrize(("new_tokens", "drafted"), [(1, 0), (2, 1), (4, 3), (5, 3), (6, 4), (41, 30)])
def test_drafts_count_only_within_the_limit(new_tokens, drafted):
    engine, request = paper_drafting_engine("ngram", 100, always), Request([1, 2], new_tokens)
    serve(engine, [request])
    assert (request.draft_tokens, request.accepted_tokens) == (drafted, drafted)
    assert (engine.totals.draft_tokens, engine.totals.accepted_tokens) == (drafted, drafted)


def test_wrong_drafts_count_as_verified():
    engine, request = paper_drafting_engine("ngram", 100, never), Request([1, 2], 11)
    serve(engine, [request])
    assert (request.draft_tokens, request.accepted_tokens) == (8 * 3 + 2 + 1, 0)


def test_steps_repeat_while_the_rows_stay_the_same():
    engine = paper_drafting_engine("eagle", 400, lambda checksum: checksum % 2)
    serve(engine, [Request([1, 2], 100), Request([3], 100)])
    assert sum(not step.repeats for step in engine.runner.steps) <= 6


def test_at_most_one_step_runs_past_the_last_token():
    engine = paper_drafting_engine("eagle", 400, always, steps_in_flight=6)
    serve(engine, [Request([1, 2], 41)])
    assert len(drafts_of(engine)) <= 10 + 1


def test_a_fixed_count_drafts_between_the_chunks_of_other_prompts():
    engine, request = paper_drafting_engine("eagle", 400, always, max_tokens=8), Request([1], 11)
    serve(engine, [request, Request([2] * 300, 1)])
    assert request.accepted_tokens == 6


@pytest.mark.parametrize("method", DRAFTERS)
def test_drafts_that_hold_go_on_at_the_full_count(method):
    engine = paper_drafting_engine(method, 400, always, adaptive=True)
    serve(engine, [Request([1, 2], 200)])
    assert set(drafts_of(engine)) == {3}


@pytest.mark.parametrize("method", DRAFTERS)
def test_drafts_that_never_hold_stop_but_for_rare_probes(method):
    engine = paper_drafting_engine(method, 400, never, adaptive=True)
    serve(engine, [Request([1, 2], 400)])
    assert drafts_of(engine)[0] == 3
    assert 1 <= sum(drafts_of(engine)[30:]) <= 400 / 16


def test_drafting_starts_again_once_drafts_hold():
    hold = []
    engine = paper_drafting_engine("draft_model", 400, lambda _: bool(hold), adaptive=True)
    call = add(engine, [Request([1, 2], 400)])
    for _ in range(100):
        engine.step()
    assert Counter(drafts_of(engine)[-30:])[0] >= 28
    hold.append(True)
    finish(engine, call)
    assert set(drafts_of(engine)[-30:]) == {3}


def test_a_larger_batch_drafts_fewer_tokens_and_then_none():
    chosen = []
    for rows in (1, 16, 64):
        sizes = {"max_rows": 64, "max_tokens": 256}
        engine = paper_drafting_engine("draft_model", 4000, lambda n: n % 10 < 6, adaptive=True, **sizes)
        serve(engine, [Request([row % 7, row // 7 % 7, row // 49], 40) for row in range(rows)])
        at_full_size = [step for step in engine.runner.steps[1:] if len(step.rows) == rows]
        chosen.append(Counter(step.kind.drafts for step in at_full_size).most_common(1)[0][0])
    assert chosen == [3, 1, 0]
    assert not any(step.draft_plan.catch_ups for step in at_full_size)


def test_a_lone_call_takes_the_same_steps_whatever_came_before():
    def steps(earlier):
        engine = paper_drafting_engine(
            "eagle", 400, lambda n: n % 4 == 0, adaptive=True, prefix_caching=False
        )
        serve(engine, [Request([5], count) for count in earlier])
        del engine.runner.steps[:]
        serve(engine, [Request([1, 2], 60), Request([3], 90)])
        return [step.kind for step in engine.runner.steps]

    assert steps([]) == steps([200, 7])


def test_a_draft_model_reads_a_shared_prefix_once():
    engine, stem = paper_drafting_engine("draft_model", 400, always), [1, 2, 3, 4] * 25
    serve(engine, [Request([*stem, last], 9) for last in range(4)])
    serve(engine, [Request([*stem, 5], 9)])
    assert len(stem) <= engine.runner.caught_up <= len(stem) + 5 * 4
