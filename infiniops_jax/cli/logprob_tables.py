"""The log-probabilities that a request asked for, as a terminal shows them below its answer."""

from collections.abc import Iterator, Mapping, Sequence

from infiniops_jax.llama import Result
from infiniops_jax.text.tokenizer import Tokenizer


def logprob_tables(result: Result, prompt_token_ids: Sequence[int], tokenizer: Tokenizer) -> str:
    lines: list[str] = []
    if result.prompt_logprobs is not None:
        rows = _rows(prompt_token_ids, result.prompt_logprobs, result.prompt_top_logprobs, tokenizer)
        lines += ["Log-probabilities of the prompt:", *rows]
    if result.top_logprobs:
        rows = _rows(result.token_ids, result.logprobs, result.top_logprobs, tokenizer)
        lines += ["Log-probabilities of the answer:", *rows]
    return "".join(f"{line}\n" for line in lines)


def _rows(
    tokens: Sequence[int],
    logprobs: Sequence[float | None],
    best: Sequence[Mapping[int, float] | None] | None,
    tokenizer: Tokenizer,
) -> Iterator[str]:
    def spelled(token: int) -> str:
        data = tokenizer.token_bytes(token)
        try:
            return repr(data.decode())
        except UnicodeDecodeError:  # A part of a character.
            return repr(data)

    # A prompt that failed has fewer scores than tokens.
    for token, logprob, top in zip(tokens, logprobs, best or [None] * len(tokens), strict=False):
        score = "" if logprob is None else f"{logprob:.3f}"
        others = "  ".join(f"{spelled(other)} {value:.3f}" for other, value in (top or {}).items())
        yield f"{score:>9}  {spelled(token):<20}{f'  best: {others}' if others else ''}".rstrip()
