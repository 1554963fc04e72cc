"""The scheduler, its batch inputs and the engine, on a device with no model."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infiniops_jax.engine.request import Request, Sampling
from infiniops_jax.engine.shapes import Limits
from support.paper_calls import (
    add,
    assert_as_alone,
    finish,
    serve,
    serve_any_calls,
)
from support.paper_device import NO_OVERFLOW, VOCABULARY, Overflow, alone, paper_engine
from support.results import chunks, preemptions


@settings(max_examples=250, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=True))
def test_any_calls_in_any_pool_give_each_request_what_it_gets_alone(random):
    page_size, pages = random.choice([1, 2, 4, 16]), random.randint(2, 24)
    rows, tokens = random.choice([1, 2, 7, 8]), random.choice([8, 16, 21, 64])
    engine = paper_engine(
        pages,
        least_pages=random.randint(1, pages),
        prefix_caching=random.random() < 0.8,
        overflow=random.choice([NO_OVERFLOW, NO_OVERFLOW, Overflow(6), Overflow(6, window=3)]),
        page_size=page_size,
        max_rows=rows,
        max_tokens=tokens,
        least_tokens=2,
        steps_in_flight=random.randint(1, 4),
        awaits_prompts=random.random() < 0.3,
        pads_finely=random.random() < 0.5,
        compiles_ahead=True,
        busy_pool_growth=4,
    )
    serve_any_calls(engine, random, page_size * pages)
    assert all(step.shape.rows <= rows and step.shape.tokens <= tokens for step in engine.runner.steps)


def test_a_waiting_request_joins_as_soon_as_one_ends():
    engine = paper_engine(100, max_rows=2)
    serve(engine, [Request([1], 40), *(Request([2, 3], 4) for _ in range(10))])
    assert [len(step.rows) for step in engine.runner.steps] == [2] * 40


def test_a_long_prompt_takes_chunks_while_another_request_decodes():
    engine = paper_engine(100, max_tokens=16)
    serve(engine, [Request([1], 9), Request([2] * 60, 1)])
    counts = [[end - start for _, start, end in chunks([step])] for step in engine.runner.steps]
    assert counts == [[1, 15]] * 4 + [[1]] * 5


def test_on_a_cpu_the_first_token_comes_before_a_decode_step_is_sent():
    engine, request = paper_engine(100, awaits_prompts=Limits.of_cpu(16).awaits_prompts), Request([1, 2], 9)
    call = add(engine, [request])
    assert engine.step() == [call]
    assert (len(request.logprobs), len(engine.runner.steps)) == (1, 1)
    engine.step()
    assert (len(request.logprobs), len(engine.runner.steps)) == (2, 4)


def test_a_prompt_that_gets_one_token_a_step_is_not_taken_for_decoding():
    serve(paper_engine(100, max_rows=2, max_tokens=2, least_tokens=2), [Request([1], 9), Request([2] * 5, 2)])


def test_beside_decoding_rows_a_prompt_is_cut_to_spare_padding():
    engine = paper_engine(100)
    serve(engine, [Request([1], 9), Request([2] * 38, 1)])
    assert [step.shape.tokens for step in engine.runner.steps[:3]] == [32, 8, 0]


def test_the_newest_request_is_preempted_and_recomputed():
    engine = paper_engine(10, prefix_caching=False)
    old, new = Request([1, 2], 30), Request([3, 4], 30)
    serve(engine, [old, new])
    starts = [row.request for row, start, _ in chunks(engine.runner.steps) if start == 0]
    assert starts == [old, new, new]


@pytest.mark.parametrize(("prefix_caching", "first", "second"), [(True, 40 + 6 * 2, 2), (False, 6 * 42, 42)])
def test_a_prefix_is_computed_once_within_a_call_and_between_calls(prefix_caching, first, second):
    engine = paper_engine(100, prefix_caching=prefix_caching)
    serve(engine, [Request([5] * 41 + [last], 1) for last in range(6)])
    assert engine.runner.tokens_computed == first
    serve(engine, [Request([5] * 41 + [6], 1)])
    assert engine.runner.tokens_computed == first + second


OVERFLOWS = Overflow(VOCABULARY, spoils_silently=True)  # No row ever makes that token.


@pytest.mark.parametrize("new_tokens", [1, 9])
@pytest.mark.parametrize("max_tokens", [64, 16, 8], ids=["same step", "in flight", "in chunks"])
def test_pages_that_a_failed_request_wrote_serve_no_other(max_tokens, new_tokens):
    engine, stem = paper_engine(100, overflow=OVERFLOWS, max_tokens=max_tokens), [1, 2, 3] * 5
    failed = Request([*stem, VOCABULARY], new_tokens)
    serve(engine, [failed, *(Request([*stem, last], new_tokens) for last in range(3))])
    serve(engine, [Request([*stem, 5], new_tokens)])
    assert failed.finish_reason == "error"


def test_pages_that_an_aborted_request_spoiled_serve_no_other():
    engine, stem = paper_engine(100, overflow=OVERFLOWS, max_tokens=8), [1, 2, 3] * 5
    call = add(engine, [Request([*stem, VOCABULARY, *stem], 9)])
    engine.step()
    engine.abort(call)
    serve(engine, [Request([*stem, 5], 9)])


def test_a_request_that_meets_a_nan_in_shared_pages_runs_again_on_its_own():
    # The first request ends well, since its NaN has left the window.
    engine = paper_engine(100, overflow=Overflow(VOCABULARY, window=3))
    requests = [Request([1, 2, 3, 4, VOCABULARY, 1, 2, 3], 5), Request([1, 2, 3, 4, 5], 5)]
    serve(engine, requests)
    assert [request.finish_reason for request in requests] == ["length", "length"]


def test_a_failure_recomputes_no_request_that_shares_only_sound_pages():
    engine, stem = paper_engine(100, overflow=OVERFLOWS), [1] * 8
    first, sound = Request([*stem, 2], 9), Request([*stem, 3], 9)
    serve(engine, [first, Request([*stem, VOCABULARY], 9), sound])
    starts = [start for row, start, _ in chunks(engine.runner.steps) if row.request is sound]
    assert starts == list(range(8, 17))


def test_results_come_as_requests_end():
    engine, requests = paper_engine(100, max_rows=2), [Request([1], count) for count in (30, 2, 0, 3, 40)]
    finish(engine, call := add(engine, requests))
    assert list(map(requests.index, call.ended)) == [2, 1, 3, 0, 4]


@pytest.mark.parametrize(("pages", "rows"), [(1000, 8), (40, 16)], ids=["no row", "no page"])
def test_an_awaited_call_does_not_wait_for_calls_that_nobody_reads(pages, rows):
    engine = paper_engine(pages, max_rows=rows, prefix_caching=False)
    streams = [add(engine, [Request([1, index], 150)]) for index in range(12)]
    for _ in range(20):
        engine.step()
    before = len(engine.runner.steps)
    finish(engine, call := add(engine, [Request([2] * 30, 3), Request([3], 3)], awaited=True))
    assert len(engine.runner.steps) - before <= 8
    assert not any(stream.has_ended for stream in streams)
    finish(engine, *streams)
    assert_as_alone([each for one in (call, *streams) for each in one.requests], NO_OVERFLOW)


def test_readers_who_keep_up_are_served_in_order_and_never_preempted():
    engine = paper_engine(1000, max_rows=2)
    calls = [add(engine, [Request([1, index], 60)], awaited=True) for index in range(4)]
    for step in range(130):
        for index, call in enumerate(calls):  # Each is away for 9 steps in 10.
            engine.set_awaited(call, (step + index) % 10 == 0)
        engine.step()
    starts = [row.call for row, start, end in chunks(engine.runner.steps) if end - start > 1]
    assert starts == calls
    assert all(call.has_ended for call in calls)


def test_an_error_in_a_callback_ends_that_request_alone_and_its_pages_serve_no_other():
    engine, broken, sound = paper_engine(100), Request([1] * 9, 9), Request([2] * 9, 9)
    broken.stops_at = lambda _: 1 / (3 - len(broken.logprobs)) < 0
    calls, scheduler = [add(engine, [broken]), add(engine, [sound])], engine.scheduler
    finish(engine, *calls)
    assert (broken.finish_reason, broken.logprobs.tolist()) == ("error", alone(broken)[1][:3])
    assert broken.error == "The check of new token 4 raised ZeroDivisionError('division by zero')."
    assert ([call.error for call in calls], engine.scheduler) == ([None, None], scheduler)
    assert_as_alone([sound], NO_OVERFLOW)
    for token, computed in [(1, 9), (2, 1)]:
        before = engine.runner.tokens_computed
        serve(engine, [Request([token] * 9, 1)])
        assert engine.runner.tokens_computed - before == computed


@pytest.mark.parametrize(("failures", "failed"), [(1, [2]), (2, [0, 1, 2])])
def test_a_failed_step_goes_to_its_newest_call_and_if_it_fails_again_to_all_of_its_calls(failures, failed):
    engine = paper_engine(100, max_rows=3)
    calls = [add(engine, [Request([1, index], 9)]) for index in range(3)]
    engine.runner.launch = lambda *_: 1 / 0
    for _ in range(failures):
        engine.step()
    del engine.runner.launch
    finish(engine, *calls)
    assert [index for index, call in enumerate(calls) if call.error] == failed
    assert_as_alone([call.requests[0] for call in calls if not call.error], NO_OVERFLOW)


def test_a_calls_shapes_do_not_depend_on_how_large_the_pool_was():
    engine, shapes = paper_engine(1000, least_pages=1, page_size=16, prefix_caching=False), []
    for _ in range(2):
        finish(engine, add(engine, [Request([1] * 7, 1030), Request([2] * 90, 950)]))
        shapes.append([step.shape for step in engine.runner.steps])
        engine.runner.steps.clear()
    assert shapes[0] == shapes[1]
    assert len({shape.table_width for shape in shapes[0]}) == 2


def test_an_answer_is_a_prefix_for_the_next_turn():
    engine, turn = paper_engine(100), Request([1, 2, 3], 40)
    serve(engine, [turn])
    before = engine.runner.tokens_computed
    serve(engine, [Request([*turn.tokens, 4], 1)])
    assert engine.runner.tokens_computed - before <= 8


def test_rows_that_stay_are_seldom_sent_new_inputs():
    engine = paper_engine(1000, page_size=16, least_tokens=64)
    serve(engine, [Request([1] * length, 300) for length in range(1, 9)])
    assert (
        sum(not step.repeats for step in engine.runner.steps) <= 5
    )  # The prompts, the first decode, and three for pages.


def test_a_pool_that_may_grow_takes_only_what_the_requests_need():
    engine = paper_engine(10**6, least_pages=1, page_size=16)
    for call in range(3):
        serve(engine, [Request([call] * 320 + [last], 10) for last in range(7)])
    assert engine.scheduler.pool.size == 32  # 20 shared pages and 7 others.


def test_while_calls_overlap_the_pool_takes_fewer_sizes():
    engine = paper_engine(1000, least_pages=4, busy_pool_growth=16)
    calls = [add(engine, [Request([1, index], 12)]) for index in range(2)]
    finish(engine, *calls)
    assert engine.scheduler.pool.size == 64
    serve(engine, [Request([2] * 280, 1)])
    assert engine.scheduler.pool.size == 128


def test_once_steps_are_efficient_no_request_starts_that_would_be_preempted():
    engine = paper_engine(100, max_rows=32, prefix_caching=False)  # It has room for 10 whole requests.
    serve(engine, [Request([1, index], 38) for index in range(20)])
    assert max(len(step.rows) for step in engine.runner.steps) >= 9
    assert preemptions(engine.runner.steps) == 0


def test_the_last_few_requests_of_a_job_get_no_wave_of_their_own():
    engine = paper_engine(331, max_rows=64, max_tokens=1024, prefix_caching=False)  # For 33 whole requests.
    serve(engine, [Request([1] * 23 + [index], 16) for index in range(34)])
    assert max(len(step.rows) for step in engine.runner.steps) == 34


@pytest.mark.parametrize(("length", "tokens"), [(2048, [2048, 256]), (1600, [2048]), (290, [384])])
def test_a_prompts_other_answers_start_a_step_later_only_if_that_spares_much_padding(length, tokens):
    sizes = {"page_size": 16, "max_rows": 32, "max_tokens": 8192, "least_tokens": 128, "pads_finely": True}
    engine = paper_engine(300, prefix_caching=False, **sizes)
    requests = [Request([1] * length, 1, sampling=Sampling(seed, 1.0)) for seed in range(16)]
    for request in requests:
        request.group = b"one prompt"
    serve(engine, requests)
    assert [step.shape.tokens for step in engine.runner.steps] == tokens


@pytest.mark.parametrize(("tokens", "launched"), [(4096, 2), (2048, 3), (512, 6)])
def test_few_long_steps_are_in_flight(tokens, launched):
    engine = paper_engine(200, prefix_caching=False, page_size=256, max_tokens=tokens, steps_in_flight=6)
    add(engine, [Request([1] * tokens, 1) for _ in range(8)])
    engine.step()
    assert len(engine.runner.steps) == launched
