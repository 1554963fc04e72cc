"""Reads the rows of a CSV or TSV file, by the names in its header."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

from infiniops_jax.cli.entries import PROMPT_KEYS, known_key
from infiniops_jax.cli.text_input import MAX_PROMPT_CHARACTERS, too_long

HEADER_LINES = 30  # A title and notes may stand above the header.
_MAX_HEADER_CHARACTERS = 100_000
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # In a table of one column, a comma is a part of the prompt.
_EMPTY_ROW = re.compile(r"\s*|```|[ :]*---[-: ]*")  # Or the fence or rule of a table in Markdown.
_MISSING_MARKS = "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "None"


class _Header(NamedTuple):
    """A table's header row."""

    line: int
    names: list[str]
    delimiter: str
    is_padded: bool  # Typed with a space after each delimiter.


def read_rows(lines: Iterator[str], name: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's filled cells by their keys, after the name of its place."""
    top = list(islice(lines, HEADER_LINES))
    header = _find_header(top)
    if header is None:
        if first := next((line for line in top if line.strip()), None):
            raise ValueError(
                f"{name} has no header with a column named `prompt` in its first {HEADER_LINES} lines, and "
                f"starts with {first[:60]!r}. Add one, or pass --format text if each line is a prompt."
            )
        return
    keys = [known_key(column) for column in header.names]
    if twice := next((key for key in filter(None, keys) if keys.count(key) > 1), None):
        raise ValueError(f"Line {header.line} of {name}: the header has more than one `{twice}` column.")

    for place, cells in _rows(chain(top[header.line :], lines), header, name):
        is_header_again = len(keys) > 1 and _trimmed(cells) == header.names
        if _EMPTY_ROW.fullmatch("".join(cells)) or is_header_again:
            continue
        if any(map(str.strip, cells[len(keys) :])):
            raise ValueError(
                f"{place}: it has {len(_trimmed(cells))} cells, and the header names {len(keys)}. "
                f"Put double quotes round a cell that holds {header.delimiter!r}."
            )
        if header.is_padded:
            cells = [cell.strip(" ") for cell in cells]
        filled = {key: cell for key, cell in zip(keys, cells, strict=False) if key and cell.strip(" ")}
        for key, cell in filled.items():
            if cell in _MISSING_MARKS and key not in ("id", "prompt"):
                raise ValueError(f"{place}: `{key}` is {cell!r}. Leave the cell empty if it has no value.")
        yield place, filled


def looks_like_table(top: Sequence[str]) -> bool:
    """Stricter than the reader, since a sentence may have the word "prompt" between two commas."""
    header = _find_header(top)
    if header is None:
        return False
    if len(header.names) == 1:
        return not any(map(str.strip, top[: header.line - 1]))
    return all(re.fullmatch(r"\w*( \w+)?", column) for column in header.names)


def _find_header(top: Sequence[str]) -> _Header | None:
    headers = (
        _as_header(line, number) for number, line in enumerate(top, 1) if line.strip(" " + _DELIMITERS)
    )
    for header in headers:
        if header and len(header.names) == 1:  # It may be the title "Prompt", above the real header.
            below = next(headers, None)
            return below if below and len(below.names) > 1 else header
        if header:
            return header
    return None


def _as_header(line: str, number: int) -> _Header | None:
    if len(line) > _MAX_HEADER_CHARACTERS:
        return None
    for delimiter in filter(f"{line}{_NO_DELIMITER}".__contains__, _DELIMITERS + _NO_DELIMITER):
        names = _trimmed(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))
        if any(known_key(column) in PROMPT_KEYS for column in names):
            return _Header(number, names, delimiter, f"{delimiter} " in line)
    return None


def _rows(lines: Iterator[str], header: _Header, name: str) -> Iterator[tuple[str, list[str]]]:
    csv.field_size_limit(MAX_PROMPT_CHARACTERS)
    ended = (f"{line}\n" for line in lines)
    reader = csv.reader(ended, delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True)
    while True:
        place = f"Line {header.line + reader.line_num + 1} of {name}"
        try:
            yield place, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            raise ValueError(
                f"{place}: a cell starts with a double quote, and does not end with one. Put double quotes "
                "round the whole cell, and write each one inside it twice."
            ) from None


def _trimmed(cells: list[str]) -> list[str]:
    """Without spaces round the cells, or the empty ones that a spreadsheet adds on the right."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
