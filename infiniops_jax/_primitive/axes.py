"""How an operator names the axes along which it can be sharded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Names = tuple[str | None, ...]


@dataclass(frozen=True)
class Axes:
    """The names of the axes along which a call can be sharded into smaller calls.

    Names line up with an array's last axes, as shapes do in broadcasting. Axes that share a name are
    sharded together, into equal parts. One that is `None`, has no name or has size 1 stays whole.

    Args:
        operands: Where two operands are sharded in ways that conflict, the earlier has its way.
        outputs: A written operand's result has that operand's names, and is not listed here.
        counts: How many items an axis holds, where its size is a multiple of that.
    """

    operands: Mapping[str, Names]
    outputs: Sequence[Names] = ()
    counts: Mapping[str, int] = field(default_factory=dict)


def row_axes(count: int) -> Names:
    """Names for leading axes that are all independent."""
    return tuple(f"rows{index}" for index in range(count))


def row_by_row(input: Any, **_: Any) -> Axes:
    """The axes of an operator that makes each row of its output from that whole row of `input`."""
    rows = (*row_axes(input.ndim - 1), None)
    return Axes({"input": rows}, [rows])
