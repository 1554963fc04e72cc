"""Reads a file or a pipe as text, a piece at a time, so that one past the limits is never held whole."""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from typing import BinaryIO

MAX_PROMPT_CHARACTERS = 20_000_000  # Of a line, a cell or a JSON entry. A million tokens are about 4 million.
MAX_FILE_CHARACTERS = 1_000_000_000
MAX_FILE_LINES = 20_000_000
_CHUNK_BYTES = 1 << 20

_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet, a document or a zip archive (such as .xlsx, .ods or .docx)",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file (.xls or .doc)",
    b"PAR1\x15": "a Parquet file",
    b"ARROW1\0": "an Arrow file",
    b"%PDF-": "a PDF file",
    b"{\\rtf": "a rich text file (.rtf)",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
}


def read_text(file: BinaryIO, name: str) -> Iterator[str]:
    """The text in chunks, with every line end as `\\n`."""
    data = file.read(_CHUNK_BYTES)
    for signature, kind in _NOT_TEXT.items():
        if data.startswith(signature):
            raise ValueError(f"{name} is {kind}. Save the prompts as plain text, CSV or JSON.")
    encoding = json.detect_encoding(data)  # UTF-8, 16 or 32, with or without a byte-order mark.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, characters = 1, 0
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "replace")
            line += before.replace("\r\n", "\n").replace("\r", "\n").count("\n")
            raise ValueError(
                f"Line {line} of {name}: the byte {error.object[error.start]:#x} is not {error.encoding}. "
                "Save the file as UTF-8 text."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise ValueError(f"Line {line} of {name}: it has a NUL byte, so the file is binary, not text.")
        line, characters = line + text.count("\n"), characters + len(text)
        if characters > MAX_FILE_CHARACTERS or line - 1 > MAX_FILE_LINES:
            raise ValueError(
                f"{name} is past the limit of {MAX_FILE_CHARACTERS:,} characters or "
                f"{MAX_FILE_LINES:,} lines. Split it into several jobs."
            )
        yield text
        if not data:
            return
        data = file.read(_CHUNK_BYTES)


def split_lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    """Cuts at `\\n` alone, since `str.splitlines` also cuts at characters that a prompt may hold."""
    number, unfinished = 1, ""
    for chunk in chunks:
        lines = chunk.split("\n")
        lines[0] = unfinished + lines[0]
        if len(lines[0]) > MAX_PROMPT_CHARACTERS:  # The others are shorter than a chunk.
            raise too_long(f"Line {number} of {name}")
        unfinished = lines.pop()
        number += len(lines)
        # Files that were joined with `cat` keep their byte-order marks.
        yield from (line.removeprefix("\ufeff") for line in lines)
    yield unfinished.removeprefix("\ufeff")


def too_long(place: str) -> ValueError:
    return ValueError(f"{place}: it is longer than the limit of {MAX_PROMPT_CHARACTERS:,} characters.")
