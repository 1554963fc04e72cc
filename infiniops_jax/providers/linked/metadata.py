"""Reads the YAML file that describes a linked library."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from .errors import LinkError


@dataclass(frozen=True)
class Source:
    """The location of a shared library, within an installed distribution."""

    distribution: str
    pattern: str  # A glob, from the folder that the distribution is installed in.


@dataclass(frozen=True)
class Metadata:
    """The contents of a linked library's YAML file."""

    library: Source
    runtime: Source  # What the library and our adapter are both compiled against.
    signatures: Mapping[str, str]  # Each operator's function, demangled.


class _UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two equal keys, and say nothing."""
        for key, count in Counter(str(key.value) for key, _ in node.value).items():
            if count > 1:
                raise LinkError(f"the key `{key}` is repeated")
        return super().construct_mapping(node, deep)


def read_metadata(path: Path) -> Metadata:
    try:
        top = _with_keys(
            yaml.load(path.read_bytes(), _UniqueKeyLoader),
            "the file",
            ("distribution", "library", "runtime", "operators"),
        )
        runtime = _with_keys(top["runtime"], "`runtime`", ("distribution", "library"))
        operators = _mapping(top["operators"], "`operators`")
        return Metadata(
            _source(top), _source(runtime), {name: _signature(operators, name) for name in operators}
        )
    except (LinkError, OSError, yaml.YAMLError) as error:
        raise LinkError(f"{path.name}: {error}") from None


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise LinkError(f"{what} must be a mapping, got {value!r}")
    return value


def _with_keys(value: Any, what: str, keys: Sequence[str]) -> dict[str, Any]:
    mapping, expected = _mapping(value, what), f"Its keys are {', '.join(keys)}"
    if unknown := [key for key in mapping if key not in keys]:
        raise LinkError(f"{what} has the unknown key `{unknown[0]}`. {expected}")
    if absent := [key for key in keys if key not in mapping]:
        raise LinkError(f"{what} lacks the key `{absent[0]}`. {expected}")
    return mapping


def _text(mapping: dict[str, Any], key: str) -> str:
    if not isinstance(value := mapping[key], str) or not value:
        raise LinkError(f"`{key}` must be text, got {value!r}")
    return value


def _source(mapping: dict[str, Any]) -> Source:
    pattern = PurePosixPath(_text(mapping, "library"))
    if pattern.is_absolute() or ".." in pattern.parts:
        raise LinkError(f"`library` must stay inside its distribution's folder, got {pattern}")
    return Source(_text(mapping, "distribution"), str(pattern))


def _signature(operators: dict[str, Any], name: str) -> str:
    if "(" not in (signature := _text(operators, name)):
        raise LinkError(f"`{name}` must be a signature with its parameters, got {signature!r}")
    return signature
