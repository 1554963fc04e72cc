"""Calls for an engine on a paper device, and checks on what they get."""

from infiniops_jax.engine.request import GREEDY, Call, Request, Sampling
from support.paper_device import VOCABULARY, alone


def add(engine, requests, awaited=False):
    call = Call(requests)
    engine.add(call)
    engine.set_awaited(call, awaited)
    return call


def finish(engine, *calls):
    for _ in range(20_000):
        if all(call.has_ended or call.error for call in calls):
            return
        engine.step()
    raise AssertionError("the requests never ended")


def serve(engine, requests):
    finish(engine, call := add(engine, requests))
    assert call.error is None
    assert_as_alone(requests, engine.runner.overflow)
    assert_no_page_is_held(engine)


def assert_as_alone(requests, overflow):
    for request in requests:
        tokens, logprobs = alone(request, overflow)
        made = len(request.logprobs) if request.finish_reason == "abort" else len(logprobs)
        assert request.tokens.tolist() == tokens[: request.prompt_length + made]
        assert request.logprobs.tolist() == logprobs[:made]
        if request.finish_reason != "abort":
            unless_stopped = "length" if len(tokens) == request.max_length else "error"
            assert request.finish_reason == (
                "stop" if made and tokens[-1] in request.end_tokens else unless_stopped
            )


def assert_no_page_is_held(engine):
    pool = engine.scheduler.pool
    assert (pool.available, engine.scheduler.running, engine.scheduler.waiting.head()) == (
        pool.limit,
        [],
        None,
    )


def draw_requests(random, stems, room):
    requests = []
    for _ in range(random.randint(1, 12)):
        prompt = random.choice(stems)[: random.randint(0, room)]
        prompt = [*prompt, *random.choices(range(VOCABULARY), k=random.randint(not prompt, 9))][: room - 1]
        new_tokens = min(random.choice([0, 1, 2, 7, 30, 200]), room - len(prompt))
        sampling = random.choice([GREEDY, Sampling(random.getrandbits(32), 1.0)])
        requests.append(Request(prompt, new_tokens, frozenset(random.choice([[], [0]])), sampling))
    return requests


def serve_any_calls(engine, random, pool_tokens):
    """Calls overlap, are awaited, aborted and fail, at any point of each other's work."""
    room, calls, everything, were_aborted = min(pool_tokens, 70), [], [], set()
    stems = [random.choices(range(VOCABULARY), k=room) for _ in range(2)]
    for _ in range(random.randint(1, 5)):
        calls.append(add(engine, draw_requests(random, stems, room), awaited=random.random() < 0.5))
        everything += calls[-1].requests
        for _ in range(random.choice([0, 1, 3, 40])):
            engine.step()
            if random.random() < 0.2:
                engine.set_awaited(random.choice(calls), random.random() < 0.5)
        stems.append(random.choice(everything).tokens.tolist())  # A chat's next turn.
        if random.random() < 0.3:
            engine.abort(aborted := random.choice(calls))
            were_aborted.add(aborted)
        if random.random() < 0.15:
            engine.runner.read = lambda: 1 / 0
            engine.step()
            del engine.runner.read
    finish(engine, *calls)
    assert not engine.calls
    for call in calls:
        assert isinstance(call.error, ZeroDivisionError | None)
        assert sorted(map(id, call.ended)) == sorted(id(each) for each in call.requests if each.finish_reason)
        assert call in were_aborted or all(each.finish_reason != "abort" for each in call.requests)
    everything = [request for request in everything if request.finish_reason]
    assert_as_alone(everything, engine.runner.overflow)
    assert_no_page_is_held(engine)
