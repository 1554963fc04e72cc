"""Turns a request's tokens into text as they come, and watches for stop strings."""

from collections.abc import Iterable, Mapping, Sequence

from infiniops_jax.text.detokenizer import Detokenizer

_FIRST_MARK = 0xD800  # Decoded text has no surrogates, so they can stand for tokens.


class TextStream:
    """A request's text so far. It only grows, and holds no half character or possible stop string."""

    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], textless: Mapping[int, str], min_tokens: int = 0
    ) -> None:
        """`textless` spells the tokens that have no text, so that a stop string can name them.

        A stop string that ends within the first `min_tokens` does not count.
        """
        self.stopped, self._tokens_before_stops = False, min_tokens
        self._detokenizer, self._has_stops = detokenizer, bool(stops)
        self._unread: list[str] = []
        self._held = ""
        self._in_text = _StopSearch(stops)

        # A second search sees the text with a mark in the place of each token that a stop spells.
        self._marks: dict[int, str] = {}
        marked = list(stops)
        spelled = [token for token, text in textless.items() if text and any(text in stop for stop in stops)]
        for index, token in enumerate(sorted(spelled, key=lambda token: -len(textless[token]))):
            self._marks[token] = chr(_FIRST_MARK + index)
            marked = [stop.replace(textless[token], self._marks[token]) for stop in marked]
        self._in_marked_text = _StopSearch([stop for stop in marked if stop not in stops])
        self._remove_marks = dict.fromkeys(map(ord, self._marks.values()))

    @property
    def text(self) -> str:
        """All that has not been read."""
        return "".join(self._unread)

    def read(self) -> str:
        """The text that has come since the last call."""
        unread, self._unread = self._unread, []
        return "".join(unread)

    def extend(self, tokens: Iterable[int]) -> None:
        """As `add` for each. Only the last may complete a stop string."""
        if self._has_stops:
            for token in tokens:
                self.add(token)
        else:
            self._unread.append(self._detokenizer.decode(tokens))

    def add(self, token: int) -> bool:
        """Returns whether a stop string has appeared. The text ends before it."""
        piece = self._detokenizer.decode((token,))
        self._tokens_before_stops -= 1
        may_stop = self._tokens_before_stops < 0
        found, held = self._in_text.add(piece, may_stop)
        if self._marks:
            found_marked, held_marked = self._in_marked_text.add(self._marks.get(token, piece), may_stop)
            # A stop that was found wins over one that has only begun. Otherwise the earlier one does.
            held_marked = held_marked.translate(self._remove_marks)
            if (found_marked, len(held_marked)) > (found, len(held)):
                found, held = found_marked, held_marked
        pending = self._held + piece
        self._unread.append(pending[: len(pending) - len(held)])
        self._held, self.stopped = "" if found else held, found
        return found

    def finish(self) -> None:
        """No more tokens come, so what was held back is text."""
        self._unread.append(self._held)
        self._held = ""


class _StopSearch:
    """A search for stop strings in a text that arrives in parts."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self._first_characters = {stop[0] for stop in stops}

    def add(self, piece: str, may_stop: bool) -> tuple[bool, str]:
        """Whether a stop has appeared, and the text from where it, or what may become one, begins."""
        text = self._held + piece
        if self._first_characters.isdisjoint(text):
            return False, ""
        if may_stop and (starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]):
            return True, text[min(starts) :]
        ends = (text[start:] for start in range(len(text)))
        self._held = next(filter(self._may_become_a_stop, ends), "")
        return False, self._held

    def _may_become_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops) and not any(
            stop in text for stop in self._stops
        )
