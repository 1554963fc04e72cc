"""Reads a shared library's dynamic symbols, without loading it and without binutils."""

import ctypes
import functools
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from .errors import LinkError

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SECTION_TABLE = struct.Struct("<40xQ10xHH")  # Its offset, the size of an entry, and their count.
_SECTION = struct.Struct("<4xI16xQQI")
_SYMBOL = struct.Struct("<I2xH16x")  # Where its name is, and the section that defines it.
_DYNAMIC_SYMBOLS, _UNDEFINED = 11, 0


class _Section(NamedTuple):
    """An ELF section header."""

    kind: int
    offset: int
    size: int
    link: int  # For symbols, the section of their names.


@dataclass(frozen=True)
class Symbols:
    """The mangled names in a library's dynamic symbol table."""

    exported: list[str]
    imported: list[str]

    @classmethod
    def of(cls, library: Path) -> Self:
        try:
            with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
                found = _dynamic_symbols(image)
        except (OSError, ValueError, IndexError, struct.error) as error:
            raise LinkError(f"{library} cannot be read as a shared library: {error}") from None
        return cls(
            exported=[name for name, section in found if section != _UNDEFINED],
            imported=[name for name, section in found if section == _UNDEFINED],
        )

    @property
    def cxx11_abi(self) -> int | None:
        """Its `_GLIBCXX_USE_CXX11_ABI`, or `None` if it does not show.

        A function that takes no string has one name under both, so only the other symbols can tell.
        """
        names = self.exported + self.imported
        if any("St7__cxx11" in name for name in names):
            return 1
        return 0 if any(name.startswith(("_ZNSs", "_ZNKSs")) for name in names) else None

    def overloads(self, function: str) -> dict[str, str]:
        """The mangled name of each exported signature of a function such as `flash::mha_fwd`."""
        last_part = function.rpartition("::")[2]
        signatures = {demangle(name): name for name in self.exported if last_part in name}
        return {text: name for text, name in signatures.items() if text.startswith(f"{function}(")}


def _dynamic_symbols(image: mmap.mmap) -> list[tuple[str, int]]:
    if image[: len(_ELF64_LITTLE_ENDIAN)] != _ELF64_LITTLE_ENDIAN:
        raise ValueError("it is no 64-bit little-endian ELF file")
    first, step, count = _SECTION_TABLE.unpack_from(image)
    sections = [_Section(*_SECTION.unpack_from(image, first + step * index)) for index in range(count)]
    table = next((section for section in sections if section.kind == _DYNAMIC_SYMBOLS), None)
    if table is None:
        raise ValueError("it has no dynamic symbols")
    entries, names = (image[part.offset : part.offset + part.size] for part in (table, sections[table.link]))
    return [
        (names[start : names.index(b"\0", start)].decode(), section)
        for start, section in _SYMBOL.iter_unpack(entries)
    ]


@functools.cache
def _cxx_runtime() -> Any:
    runtime = ctypes.CDLL("libstdc++.so.6")
    runtime.__cxa_demangle.restype = ctypes.c_void_p
    runtime.free.argtypes = [ctypes.c_void_p]
    return runtime


def demangle(name: str) -> str:
    """A symbol or a type as `c++filt` prints it. What is not mangled stays as it is."""
    runtime = _cxx_runtime()
    if not (text := runtime.__cxa_demangle(name.encode(), None, None, None)):
        return name
    try:
        return ctypes.string_at(text).decode()
    finally:
        runtime.free(text)
