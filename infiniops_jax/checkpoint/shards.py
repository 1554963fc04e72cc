"""Which parts of a checkpoint's tensors make up one array on a device."""

from dataclasses import dataclass
from typing import NamedTuple


class Piece(NamedTuple):
    """A rectangle of a tensor, a vector being one column. What lies past the tensor's end is zeros."""

    name: str
    shape: tuple[int, ...]  # Of the whole tensor.
    rows: range
    columns: range

    @classmethod
    def whole(cls, name: str, *shape: int) -> "Piece":
        return cls(name, shape, range(shape[0]), range(shape[1] if len(shape) == 2 else 1))

    @property
    def width(self) -> int:
        """Of the whole tensor."""
        return self.shape[1] if len(self.shape) == 2 else 1


@dataclass(frozen=True)
class Share:
    """Pieces, one under another."""

    pieces: tuple[Piece, ...]
    axis: int | None = None  # Along which the devices' shares join. None if each has the whole.

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.pieces[0]
        return (sum(len(piece.rows) for piece in self.pieces), len(first.columns))[: len(first.shape)]
