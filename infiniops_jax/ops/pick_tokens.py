"""The engine's sampler, as a private operator. Its struct is `csrc/ops/pick_tokens.h`."""

from typing import Any

import jax
import numpy as np

from infiniops_jax._primitive import Operator
from infiniops_jax.ops._pick import BIAS, MAX_TOP, OPTIONS, pick

__all__ = ["BIAS", "MAX_TOP", "OPTIONS", "as_words", "pick_tokens"]


def as_words(records: np.ndarray) -> np.ndarray:
    """`OPTIONS` or `BIAS` records, as the int32 matrix that the operator takes."""
    return records.view(np.int32).reshape(-1, records.itemsize // 4)


def pick_tokens(
    logits: jax.Array,
    options: jax.Array,
    *,
    given_ids: jax.Array | None = None,
    masks: jax.Array | None = None,
    biases: jax.Array | None = None,
    counts: jax.Array | None = None,
    processed: bool = False,
    implementation: str | None = None,
) -> list[jax.Array]:
    """`sample` with every option of a request. The options are data, so one program serves any mix of them.

    A row's own log-probability is NaN if its logits are not sound, and -inf if its options leave no token.

    Args:
        logits: `[rows, vocabulary]`, in float32.
        options: The words of one `OPTIONS` record a row.
        given_ids: `[rows]`. These tokens are scored, and none is drawn.
        masks: `[any, words]`. Bit `t % 32` of word `t // 32` allows token `t`.
        biases: The words of `BIAS` records. They are sorted by row, and then by token.
        counts: `[any, vocabulary]`, with 2 for each time that a token is in the answer, and 1 more if it is
            in the prompt. A drawn token is added.
        processed: Give the log-probabilities of the distribution that is drawn from, and not the raw ones.
        implementation: Who runs it.

    Returns:
        `token_ids` and `logprobs`, and then the new `counts` if there are any. The first two are
        `[rows, 1 + MAX_TOP]`: a row's own token, its `top_count` best ones, and then 0 with -inf.
    """
    operands = {
        "logits": logits,
        "options": options,
        "given_ids": given_ids,
        "masks": masks,
        "biases": biases,
        "counts": counts,
    }
    return _OPERATOR(implementation, operands, () if counts is None else ("counts",), processed=processed)


def _outputs(logits: Any, **_: Any) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((logits.shape[0], 1 + MAX_TOP), dtype) for dtype in ("int32", "float32")]


_OPERATOR = Operator("pick_tokens", pick, _outputs)
