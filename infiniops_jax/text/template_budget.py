"""Limits on the time and the memory that a chat template takes."""

import re
import sys
import time
from collections.abc import Iterable, Iterator, MappingView, Sequence
from typing import Any

MAX_SECONDS = 3.0  # Of CPU time, and one more for each million characters and each 100 messages.
MAX_SIZE = 4_000_000  # Of one value, in characters, and 8 more for each character of the chat.
MAX_VALUES = 8  # All live values together may be as large as this many of the largest.
MAX_BITS = 10_000  # Of an integer.
ITEM_SIZE = 32  # An item of a list or a dict counts as this many characters.
_SHORT_TEXT = 64  # Shorter strings are not worth tracking.
_CONTAINERS = (list, tuple, dict, set, MappingView)
_COSTLY_CALLS = {
    *("batch", "center", "expandtabs", "format", "indent", "ljust", "replace", "rjust", "round", "zfill"),
    *("lstrip", "rstrip", "strip", "striptags", "translate", "trim", "urlize", "wordwrap"),
}
_BREAK = re.compile(r"[\t-\r\x1c-\x1e\x85\u2028\u2029]")  # A tab, or the end of a line.
_PERCENT_FIELD = re.compile(r"[%)][-#+ \d.*]*")


class OverBudgetError(Exception):
    """The error for a template that passes a limit. Some of Jinja's filters would swallow a ValueError."""


class Budget:
    """The time and memory that rendering one chat may take. They grow with the chat's size."""

    def __init__(self, chat_size: int, message_count: int) -> None:
        # Some templates look through all the messages for each message.
        self._seconds = MAX_SECONDS + chat_size / 1e6 + message_count / 100
        self._max_size = MAX_SIZE + 8 * chat_size
        self._max_memory = MAX_VALUES * self._max_size
        self._deadline = time.thread_time() + self._seconds
        self._next_check = time.monotonic() + self._seconds
        # By id: the value, its size with all that it holds, and its size without.
        self._values: dict[int, tuple[Any, int, int]] = {}
        self._memory, self._next_sweep = 0, self._max_size

    def tick(self) -> None:
        # CPU time takes a system call to read, and it never runs ahead of the clock.
        if time.monotonic() > self._next_check:
            left = self._deadline - time.thread_time()
            if left <= 0:
                raise OverBudgetError(f"ran for more than {self._seconds:.0f} seconds")
            self._next_check = time.monotonic() + left

    def admit(self, value: Any) -> Any:
        """Returns a value that the template has made, if it is within the limits."""
        self.tick()
        if type(value) is int:
            _check_bits(value.bit_length())
        self._check_size(self.size(value))
        if self._memory > self._next_sweep:
            self._forget_dead_values()
        return value

    def admit_each(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yields items, as long as a list of them would be within the limits."""
        total = 0
        for item in items:
            total += ITEM_SIZE + self.size(self.admit(item))
            self._check_size(total)
            yield item

    def join(self, texts: Iterable[str]) -> str:
        kept, total = [], 0
        for text in texts:
            total += len(text)
            self._check_size(total)
            kept.append(text)
        return self.admit("".join(kept))

    def write(self, text: str) -> str:
        """Counts output, which a macro or a block keeps in a list until it ends."""
        self._memory += 8 + min(len(text), _SHORT_TEXT)
        return self.admit(text)

    def expect(self, size: int) -> None:
        """Refuses, before it runs, an operation whose result may be as large as `size`."""
        if size > self._max_memory:
            self._check_size(size)

    def size(self, value: Any) -> int:
        """About how many characters `value` takes to print. An item that it holds twice counts twice."""
        if isinstance(value, str):
            if len(value) > _SHORT_TEXT and id(value) not in self._values:
                self._track(value, len(value), len(value))
            return len(value)
        if isinstance(value, int):
            return value.bit_length() // 3
        if isinstance(value, range):
            return ITEM_SIZE * len(value)
        if not isinstance(value, _CONTAINERS):
            return 0
        if id(value) not in self._values:
            own = ITEM_SIZE * len(value)
            items: Any = (*value, *value.values()) if isinstance(value, dict) else value
            self._track(value, own + sum(map(self.size, items)), own)
        return self._values[id(value)][1]

    def _track(self, value: Any, size: int, own: int) -> None:
        self._values[id(value)] = value, size, own
        self._memory += own + 4 * ITEM_SIZE  # The entry takes memory too.

    def _check_size(self, size: int) -> None:
        if size > self._max_size:
            raise OverBudgetError(f"built a text or a list of more than {self._max_size:,} characters")

    def _forget_dead_values(self) -> None:
        """A template that appends to a string makes many long ones, and keeps only the last."""
        for key in reversed(list(self._values)):  # A container is tracked after its items.
            if sys.getrefcount(self._values[key][0]) <= 2:  # The entry's reference, and the argument's.
                self._memory -= self._values.pop(key)[2] + 4 * ITEM_SIZE
        if self._memory > self._max_memory:
            raise OverBudgetError(f"held more than {self._max_memory:,} characters at once")
        self._next_sweep = self._memory + self._max_size

    def expect_operator(self, operator: str, left: Any, right: Any) -> None:
        if operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                    self._check_size(self.size(repeated) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            _check_bits((left.bit_length() - 1) * right)
        elif operator == "%" and isinstance(left, str):
            self.expect_call("format", left, right if isinstance(right, tuple) else [right])

    def expect_call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """For a filter or a string's method. Any other than these has a cost in proportion to its input."""
        if name not in _COSTLY_CALLS:
            return
        size = self.size(subject)
        longest = max(map(self.size, arguments), default=0)
        number = max((abs(value) for value in arguments if isinstance(value, int)), default=0)
        match name:
            case "center" | "ljust" | "rjust" | "zfill":
                self.expect(number)
            case "batch":
                self.expect(number * ITEM_SIZE)
            case "round":
                _check_bits(3 * number)
            case "indent" | "expandtabs":
                breaks = len(_BREAK.findall(str(subject))) + 1
                self.expect(breaks * max(number, longest))
            case "replace":
                old, new = (*arguments, "", "")[:2]
                self.expect(str(subject).count(str(old)) * self.size(new))
            case "format":
                fields = _PERCENT_FIELD.findall(str(subject))
                widths = [int(width) for width in re.findall(r"\d+", " ".join(fields))]
                self.expect(len(fields) * (longest + ("*" in "".join(fields)) * number) + sum(widths))
            case "strip" | "lstrip" | "rstrip" | "trim":
                self.expect(size * longest // 1000)  # Their time is the product.
            case "striptags" | "translate" | "urlize" | "wordwrap":
                self.expect(size * (longest + size // 1000))  # Their time may be quadratic.


def _check_bits(bits: int) -> None:
    if bits > MAX_BITS:
        raise OverBudgetError(f"made an integer of more than {MAX_BITS:,} bits")
