"""Describes a tokenizer to llguidance, with the bytes that our detokenizer gives each token.

llguidance can read `tokenizer.json` itself, but then it disagrees with us about added tokens and some
decoders, and a grammar that spells `<think>` fails in the middle of an answer.
"""

import llguidance

from infiniops_jax.text.tokenizer import Tokenizer

_TEXTLESS = b"\xff"  # llguidance's mark, which no UTF-8 text has.


def grammar_vocabulary(tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> llguidance.LLTokenizer:
    """For a model of `size` tokens, which may be more or fewer than the tokenizer has."""
    ends = sorted(end_tokens)
    speller = _Speller(tokenizer, max(size, ends[-1] + 1), end_tokens)
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(speller), eos_token=ends)


class _Speller:
    """What `TokenizerWrapper` reads. It is called for the tokens of a text that a grammar dictates."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, min(end_tokens)
        textless = end_tokens.union(tokenizer._vocabulary.special)
        pieces = [b"" if token in textless else tokenizer.token_bytes(token) for token in range(size)]
        # A grammar never allows a token with no bytes.
        self.tokens = [b"" if _TEXTLESS in piece else piece for piece in pieces]
        for token in end_tokens:
            self.tokens[token] = _TEXTLESS + f"<end {token}>".encode()
        # Of two tokens with the same bytes, the earlier is SentencePiece's rarely used byte token.
        self._token_of = {piece: token for token, piece in enumerate(self.tokens) if piece}
        self._longest = max(map(len, self._token_of))

    def __call__(self, data: bytes) -> list[int]:
        """The tokenizer's own choice, which the model is used to, if that spells exactly these bytes."""
        for lead in ("", "\n"):  # SentencePiece puts a space before a text, so the second try has a lead.
            tokens = self._tokenizer.encode(lead + data.decode(errors="replace"), add_special_tokens=False)
            if (own := self._ending_that_spells(data, tokens)) is not None:
                return own
        return self._longest_matches(data)

    def _ending_that_spells(self, data: bytes, tokens: list[int]) -> list[int] | None:
        start, end = len(tokens), len(data)
        while start and end:
            start -= 1
            piece = self.tokens[tokens[start]] if tokens[start] < len(self.tokens) else b""
            if not (piece and data.endswith(piece, 0, end)):
                return None
            end -= len(piece)
        return None if end else tokens[start:]

    def _longest_matches(self, data: bytes) -> list[int]:
        """It stops at a byte that no token spells."""
        tokens, start = [], 0
        while start < len(data):
            pieces = (data[start:end] for end in range(min(start + self._longest, len(data)), start, -1))
            if not (piece := next(filter(self._token_of.__contains__, pieces), b"")):
                break
            tokens.append(self._token_of[piece])
            start += len(piece)
        return tokens
