"""The order in which waiting requests start."""

from array import array
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain

from infiniops_jax.engine.request import Call, Request


class Progress:
    """The scheduler's record of a request: its pages, and how far the planned steps take it."""

    def __init__(self, request: Request, call: Call, shares_pages: bool) -> None:
        self.request, self.call = request, call
        self.shares_pages = shares_pages  # It takes pages from the prefix cache, and adds its own.
        self.borrowed = 0  # How many of its first pages came from the prefix cache.
        self.is_abandoned = False  # The request has started again, so these steps' results do not count.
        self.pages = array("i")
        self.digests: list[bytes] = []  # Of the first full pages.
        self.stored = 0  # Tokens whose keys and values the planned steps store.
        self.length = len(request.tokens)  # With the tokens that those steps make.
        self.row_index = 0  # In the last step.
        # With speculation, the device keeps its last token and its true length in this slot.
        self.slot = -1
        self.pending_drafts = 0  # In unread steps. `stored` and `length` count a draft once it has held.
        self.draft_lag = 0  # How many of the last stored tokens a draft model has not seen, at most.


class WaitingQueue:
    """The requests that have no row. Those of awaited calls go first, and otherwise the oldest do."""

    def __init__(self) -> None:
        self._of_call: OrderedDict[Call, deque[Progress]] = OrderedDict()
        self._awaited: OrderedDict[Call, None] = OrderedDict()  # `head` drops those that no longer are.

    def __bool__(self) -> bool:
        return self.head() is not None

    def __iter__(self) -> Iterator[Progress]:
        """By the age of their calls. Some may have ended."""
        return chain.from_iterable(self._of_call.values())

    def append(self, progress: Progress) -> None:
        self._of_call.setdefault(progress.call, deque()).append(progress)
        self.note_awaited(progress.call)

    def prepend(self, progress: Progress) -> None:
        self._of_call.setdefault(progress.call, deque()).appendleft(progress)
        self.note_awaited(progress.call)
        for calls in (self._of_call, self._awaited):
            if progress.call in calls:
                calls.move_to_end(progress.call, last=False)

    def note_awaited(self, call: Call) -> None:
        if call.is_awaited and call in self._of_call:
            self._awaited[call] = None

    def head(self) -> Progress | None:
        """The next to start. Requests that have ended are dropped on the way."""
        while self._of_call:
            call = next(iter(self._awaited or self._of_call))
            if self._awaited and not call.is_awaited:
                del self._awaited[call]
            elif (first := self._of_call[call][0]).request.finish_reason or first.is_abandoned:
                self.remove_first(call)
            else:
                return first
        return None

    def count_all(self) -> int:
        """Any thread may ask: `list` copies the calls in one step of C code."""
        return sum(map(len, list(self._of_call.values())))

    def count(self, call: Call) -> int:
        return len(self._of_call[call])

    def remove_first(self, call: Call) -> None:
        self._of_call[call].popleft()
        if not self._of_call[call]:
            self.remove(call)

    def remove(self, call: Call) -> None:
        self._of_call.pop(call, None)
        self._awaited.pop(call, None)
