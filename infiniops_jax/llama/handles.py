"""How callers read what the engine makes: a request at a time, as a stream, or as requests end."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any, Self

from infiniops_jax.engine.thread import Ticket
from infiniops_jax.llama.completion import Completion
from infiniops_jax.llama.results import GenerationError, Result, Update


class RequestHandle:
    """A request that `LLM.submit` has started. Dropping the handle aborts it.

    Iterating over it, with `for` or `async for`, gives its updates from the first on: one for each token,
    and a last one with the `finish_reason`. With `n` answers, their updates take turns. `await handle`
    gives `result()`.
    """

    def __init__(self, ticket: Ticket, completions: Sequence[Completion]) -> None:
        self._ticket, self._completions, call = ticket, completions, ticket.call
        # The engine's thread holds this during a wait, so it must not keep the ticket from being dropped.
        self._has_ended = lambda: call.has_ended

    @property
    def prompt_token_ids(self) -> list[int]:
        """The prompt as the model gets it."""
        request = self._completions[0].request
        return request.tokens[: request.prompt_length].tolist()

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._has_ended() or self._ticket.call.error is not None

    def result(self) -> Result:
        """Wait for the request's end, and give its first answer, even if it failed or was aborted."""
        self._ticket.wait(self._has_ended)
        return self._completions[0].result()

    def results(self) -> list[Result]:
        """The same for all `n` answers."""
        self._ticket.wait(self._has_ended)
        return [completion.result() for completion in self._completions]

    def abort(self) -> None:
        """End the request with `finish_reason="abort"`, unless it has ended. It keeps its tokens so far."""
        self._ticket.close()

    def __iter__(self) -> Iterator[Update]:
        readers = _Readers(self._completions)
        while readers.unfinished:
            self._ticket.wait(readers.has_next)
            yield readers.next()

    async def __aiter__(self) -> AsyncIterator[Update]:
        readers = _Readers(self._completions)
        while readers.unfinished:
            await self._ticket.wait_async(readers.has_next)
            yield readers.next()

    async def batches(self, pause: Callable[[], float] = lambda: 0) -> AsyncIterator[list[Update]]:
        """Like `async for`, but all that has come at once: one joined update for each answer that has news.

        That costs far less for each token. An answer's last tokens may come with its `finish_reason`.

        Args:
            pause: Gives the seconds for which tokens gather after a batch. The request's end cuts that short.
        """
        readers, bell, loop = _BatchReaders(self._completions), asyncio.Event(), asyncio.get_running_loop()
        with self._ticket.ringing(bell):  # Or the engine might preempt the request during a pause.
            while True:
                await self._ticket.wait_async(readers.has_next)
                yield readers.next()
                if not readers.unfinished:
                    return
                if (seconds := pause()) > 0 and not self.done():
                    bell.clear()
                    timer = loop.call_later(seconds, bell.set)
                    await bell.wait()
                    timer.cancel()

    def __await__(self) -> Generator[Any, None, Result]:
        yield from self._ticket.wait_async(self._has_ended).__await__()
        return self._completions[0].result()


class _UpdateReader:
    """One reader's place in an answer's tokens."""

    def __init__(self, sample: int, completion: Completion) -> None:
        self._sample, self._completion, self._request = sample, completion, completion.request
        self._text, self._tokens_read = completion.new_text_stream(), 0

    def has_next(self) -> bool:
        return bool(self._request.finish_reason) or self._tokens_read < len(self._request.logprobs)

    def next(self) -> Update:
        """One token, or the end."""
        if self._tokens_read < len(self._request.logprobs):
            return self._until(self._tokens_read + 1, None)
        return self.rest()

    def rest(self) -> Update:
        finish_reason = self._request.finish_reason  # First, so that the count is final if there is one.
        return self._until(len(self._request.logprobs), finish_reason)

    def _until(self, end: int, finish_reason: str | None) -> Update:
        request, text, start, self._tokens_read = self._request, self._text, self._tokens_read, end
        tokens = request.tokens[request.prompt_length + start : request.prompt_length + end].tolist()
        if text:
            text.extend(tokens)
            if finish_reason:
                text.finish()
        scores, top_scores = (None, None) if start else self._completion.prompt_scores()
        return Update(
            tokens,
            text.read() if text else None,
            request.logprobs[start:end].tolist(),
            finish_reason,
            request.error if finish_reason else None,
            self._completion.top_logprobs(start, end),
            scores,
            top_scores,
            self._sample,
        )


class _Readers:
    """One reader's places in all of a prompt's answers.

    Their updates come in a fixed order, by token and then by answer, so that timing plays no part in it.
    """

    def __init__(self, completions: Sequence[Completion]) -> None:
        self.unfinished = deque(starmap(_UpdateReader, enumerate(completions)))

    def has_next(self) -> bool:
        return self.unfinished[0].has_next()

    def next(self) -> Update:
        update = self.unfinished[0].next()
        if update.finish_reason:
            self.unfinished.popleft()
        else:
            self.unfinished.rotate(-1)
        return update


class _BatchReaders:
    """The same, for a reader who takes all that there is."""

    def __init__(self, completions: Sequence[Completion]) -> None:
        self.unfinished = list(starmap(_UpdateReader, enumerate(completions)))
        self._awaited = self.unfinished[:1]  # At first, since that answer computes the prompt's scores.

    def has_next(self) -> bool:
        return any(map(_UpdateReader.has_next, self._awaited))

    def next(self) -> list[Update]:
        updates, unfinished = [], []
        for reader in self.unfinished:
            if reader.has_next():
                updates.append(update := reader.rest())
                if update.finish_reason:
                    continue
            unfinished.append(reader)
        self.unfinished = self._awaited = unfinished
        return updates


def stream_text(ticket: Ticket, completion: Completion) -> Generator[str, None, None]:
    """The request starts at the first `next`."""
    try:
        ticket.open()
        # In Python 3.13, Ctrl-C at the end of a `for` that ends in an `if` would skip the `finally`.
        yield from (update.text for update in RequestHandle(ticket, [completion]) if update.text)
    finally:
        ticket.close()
    if completion.request.error:
        raise GenerationError([completion.result()])


class CompletedRequests:
    """An iterator over `(index, result)`, in the order in which requests end.

    The requests start at the first `next`. Closing it, dropping it, or an exception while it waits aborts
    those that have not ended.
    """

    def __init__(self, ticket: Ticket, completions: Sequence[Completion]) -> None:
        self._call, self._completions = ticket.call, completions
        self._items = _as_ended(ticket, completions, until_closed=True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[int, Result]:
        return next(self._items)

    def close(self) -> None:
        self._items.close()

    def finished(self, indices: Iterable[int] | None = None) -> dict[int, Result]:
        """Every result that there is, by index, yielded or not. After Ctrl-C, this is what can be saved.

        With `indices`, only those are looked at, which spares a long job decoding its answers again.
        """
        ended = {request for request in self._call.ended[:] if request.finish_reason != "abort"}
        completions = self._completions
        wanted = range(len(completions)) if indices is None else indices
        return {index: completions[index].result() for index in wanted if completions[index].request in ended}


def all_results(ticket: Ticket, completions: Sequence[Completion]) -> list[Result]:
    """In order. Each is decoded as it ends, while the others run."""
    items = _as_ended(ticket, completions, until_closed=False)
    try:
        results = [result for _, result in sorted(items)]
    finally:
        items.close()
    if any(result.error for result in results):
        raise GenerationError(results)
    return results


def _as_ended(
    ticket: Ticket, completions: Sequence[Completion], until_closed: bool
) -> Generator[tuple[int, Result], None, None]:
    ended = ticket.call.ended
    index_of = {completion.request: index for index, completion in enumerate(completions)}

    def has_at_least(count: int) -> bool:
        return len(ended) >= count

    try:
        ticket.open(until_closed and bool(completions))
        for count in range(1, len(completions) + 1):
            ticket.wait(partial(has_at_least, count))
            if until_closed and count == len(completions):
                ticket.close()  # A caller need not ask for more to have no request open.
            index = index_of[ended[count - 1]]
            yield index, completions[index].result()
    except BaseException:
        ticket.close()
        raise
