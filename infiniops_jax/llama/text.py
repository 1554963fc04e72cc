"""Turns a request's tokens into text as they come, and watches for stop strings."""

from collections.abc import Callable, Sequence

_BROKEN = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """`text` only grows. It never holds half a character, or what may become a stop string."""

    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self._decode, self._stops = decode, stops
        self._held = ""
        # A token's text can depend on the one before, so tokens are decoded after some context.
        self._tokens: list[int] = []
        self._context_tokens = self._characters_taken = 0

    def add(self, token: int) -> bool:
        """Returns whether a stop string has appeared. The text ends before it."""
        self._tokens.append(token)
        decoded = self._decode(self._tokens)
        whole = decoded.rstrip(_BROKEN)  # The next token may complete a character.
        if len(whole) > self._characters_taken:
            self._take(whole[self._characters_taken :])
            self._characters_taken = len(whole)
            if whole == decoded:
                del self._tokens[: self._context_tokens]
                self._context_tokens = len(self._tokens)
                self._characters_taken = len(self._decode(self._tokens))
        return self.stopped

    def finish(self) -> None:
        """No more tokens come, so what was held back is text."""
        if not self.stopped:
            self._take(self._decode(self._tokens)[self._characters_taken :])
            self.text += self._held

    def _take(self, piece: str) -> None:
        pending = self._held + piece
        if found := [pending.index(stop) for stop in self._stops if stop in pending]:
            self.stopped, self._held = True, ""
            self.text += pending[: min(found)]
            return
        starts = range(len(pending))
        safe = next((i for i in starts if any(s.startswith(pending[i:]) for s in self._stops)), len(pending))
        self.text += pending[:safe]
        self._held = pending[safe:]
