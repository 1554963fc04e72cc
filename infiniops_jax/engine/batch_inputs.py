"""Lays a planned step out in the arrays that the device is sent."""

from array import array
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from infiniops_jax.engine.request import GREEDY
from infiniops_jax.engine.scheduler import Step


class Draws(NamedTuple):
    """How each row samples."""

    seeds: Any  # [rows, 2], uint32.
    temperature: Any
    top_k: Any
    top_p: Any


class DecodeFeed(NamedTuple):
    tokens: Any  # `~row` stands for that row's token from the step before.
    lengths: Any  # Of the cached tokens. -1 for a row that is padding.
    block_table: Any
    draws: Draws | None  # None if every row is greedy.


class PrefillFeed(NamedTuple):
    """The arrays of `model.Prefill`, with `tokens` and `draws` as above."""

    tokens: Any
    positions: Any
    slots: Any
    query_bounds: Any
    key_bounds: Any
    last_tokens: Any
    block_table: Any
    draws: Draws | None


Feed = DecodeFeed | PrefillFeed
_Feed = TypeVar("_Feed", bound=Feed)


def lay_out(step: Step, page_size: int) -> Feed:
    pieces, (rows, padded_tokens, table_width) = step.pieces, step.shape
    table = np.zeros((rows, table_width), np.int32)
    for row, piece in enumerate(pieces):
        table[row, : len(piece.progress.pages)] = piece.progress.pages
    tokens = array("i")
    for piece in pieces:
        tokens.extend(piece.progress.request.tokens[piece.start : piece.end] or [~piece.row_before])
    starts, ends = [piece.start for piece in pieces], [piece.end for piece in pieces]
    if not padded_tokens:
        return DecodeFeed(_padded(tokens, rows), _padded(starts, rows, -1), table, _draws(step))

    counts = np.subtract(ends, starts)
    query_ends, key_ends = np.cumsum(counts), np.cumsum(ends)
    positions = np.arange(len(tokens)) + np.repeat(ends - query_ends, counts)
    pages = table[np.repeat(np.arange(len(pieces)), counts), positions // page_size]
    return PrefillFeed(
        tokens=_padded(tokens, padded_tokens),
        positions=_padded(positions, padded_tokens),
        slots=_padded(pages * page_size + positions % page_size, padded_tokens, -1),
        query_bounds=_padded([0, *query_ends], rows + 1, query_ends[-1]),
        key_bounds=_padded([0, *key_ends], rows + 1, key_ends[-1]),
        last_tokens=_padded(query_ends - 1, rows),
        block_table=table,
        draws=_draws(step),
    )


def pack(feed: Feed) -> np.ndarray:
    """One transfer in place of several, each of which costs the host 0.1 ms."""
    return np.concatenate([part.view(np.int32).ravel() for part in jax.tree.leaves(feed)])


def unpack(like: _Feed, packed: jax.Array) -> _Feed:
    parts, structure = jax.tree.flatten(like)
    flat = jnp.split(packed, np.cumsum([part.size for part in parts[:-1]]))
    arrays = [x.view(part.dtype).reshape(part.shape) for x, part in zip(flat, parts, strict=True)]
    return jax.tree.unflatten(structure, arrays)


def _padded(values: Any, size: int, filler: int = 0) -> np.ndarray:
    padded = np.full(size, filler, np.int32)
    padded[: len(values)] = values
    return padded


def _draws(step: Step) -> Draws | None:
    rows = [piece.progress.request.sampling for piece in step.pieces]
    if not any(row.temperature for row in rows):
        return None
    seeds, temperature, top_k, top_p = zip(*rows, *[GREEDY] * (step.shape.rows - len(rows)), strict=True)
    return Draws(
        np.array(seeds, np.uint64).view(np.uint32).reshape(-1, 2),
        np.array(temperature, np.float32),
        np.array(top_k, np.int32),
        np.array(top_p, np.float32),
    )
