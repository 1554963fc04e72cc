"""Checks an installed library against its metadata. A version number is no proof of an ABI."""

import importlib.metadata
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlparse

from .errors import LinkError, StaleBuildError
from .metadata import Metadata, Source
from .symbols import Symbols


@dataclass(frozen=True)
class Installed:
    """The one library that a source names."""

    distribution: str
    version: str
    path: Path
    symbols: Symbols

    def __str__(self) -> str:
        return f"{self.distribution} {self.version}"


@dataclass(frozen=True)
class Target:
    """The runtime that an adapter is compiled for. It works with no other."""

    runtime_version: str
    cxx11_abi: int


@dataclass(frozen=True)
class Resolution:
    """The result of looking up each operator's function in an installed library."""

    library: Installed
    runtime: Installed
    target: Target
    symbols: dict[str, str]  # The mangled name for each operator that resolved.
    problems: dict[str, str]  # Why each of the others did not.


def resolve(
    metadata: Metadata,
    operators: Iterable[str],
    built_for: Target | None = None,
    search_path: Sequence[str] | None = None,
) -> Resolution:
    """Find the functions of these operators, each on its own. Raises if none of them can be used.

    Args:
        built_for: The target of an adapter that exists already.
        search_path: The folders that hold distributions. `sys.path` by default.
    """
    folders = list(sys.path if search_path is None else search_path)
    library, runtime = _find(metadata.library, folders), _find(metadata.runtime, folders)
    target = _common_target(library, runtime)
    if built_for is not None:
        _require_same(built_for, target, runtime)
    symbols, problems = {}, {}
    for operator in operators:
        try:
            symbols[operator] = _find_function(library, metadata.signatures[operator])
        except LinkError as error:
            problems[operator] = str(error)
    if problems and not symbols:
        raise LinkError(". ".join(problems.values()))
    return Resolution(library, runtime, target, symbols, problems)


def _find(source: Source, folders: list[str]) -> Installed:
    found = next(iter(importlib.metadata.distributions(name=source.distribution, path=folders)), None)
    if found is None:
        raise LinkError(f"{source.distribution} is not installed")
    root, name = _root(found), f"{source.distribution} {found.version}"
    matches = sorted(path for path in root.glob(source.pattern) if path.is_file())
    if not matches:
        raise LinkError(f"{name} has no library that matches {source.pattern} in {root}")
    if len(matches) > 1:
        raise LinkError(
            f"{name} has several libraries that match {source.pattern} in {root}: "
            f"{', '.join(path.name for path in matches)}. Remove the stale ones"
        )
    return Installed(source.distribution, found.version, matches[0], Symbols.of(matches[0]))


def _root(distribution: importlib.metadata.Distribution) -> Path:
    """An editable install keeps its files in the project's own folder."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        return Path(unquote(urlparse(origin["url"]).path))
    return Path(str(distribution.locate_file(""))).absolute()


def _common_target(library: Installed, runtime: Installed) -> Target:
    own, needed = library.symbols.cxx11_abi, runtime.symbols.cxx11_abi
    if None not in (own, needed) and own != needed:
        raise LinkError(
            f"{library} has the C++ ABI {_abi_flag(own)}, and {runtime} has {_abi_flag(needed)}. "
            f"Install the {library.distribution} that was built for this {runtime.distribution}"
        )
    return Target(runtime.version, 0 if 0 in (own, needed) else 1)


def _require_same(built_for: Target, target: Target, runtime: Installed) -> None:
    if built_for.runtime_version != target.runtime_version:
        before = f"{runtime.distribution} {built_for.runtime_version}"
        raise StaleBuildError(f"it was built with {before}, and {runtime} is installed")
    if built_for.cxx11_abi != target.cxx11_abi:
        raise StaleBuildError(
            f"it was built with the C++ ABI {_abi_flag(built_for.cxx11_abi)}, "
            f"and {runtime} has {_abi_flag(target.cxx11_abi)}"
        )


def _abi_flag(value: int | None) -> str:
    return f"_GLIBCXX_USE_CXX11_ABI={value}"


def _find_function(library: Installed, signature: str) -> str:
    function = signature.partition("(")[0]
    overloads = library.symbols.overloads(function)
    if not overloads:
        raise LinkError(f"{library} does not export {function} from {library.path.name}")
    if signature not in overloads:
        raise LinkError(
            f"{library} has changed the signature of {function}. "
            f"Expected `{signature}`, found {' and '.join(f'`{found}`' for found in sorted(overloads))}"
        )
    return overloads[signature]
