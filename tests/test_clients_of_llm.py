"""The command line, the benchmarks and the examples need nothing that a user's program could not use."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NAMED_TUPLE_METHODS = {"_asdict", "_fields", "_make", "_replace"}


def nodes(folder):
    paths = sorted((ROOT / folder).glob("*.py"))
    assert paths
    return [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def attribute_of_another_object(node):
    match node:
        case ast.Attribute(value=ast.Name(id="self" | "cls")):
            return ""
        case ast.Attribute(attr=name):
            return name
        case ast.Call(func=ast.Name(id="getattr" | "setattr"), args=[_, ast.Constant(value=name), *_]):
            return name
    return ""


@pytest.mark.parametrize("folder", ["infiniops_jax/cli", "infiniops_jax/server", "benchmarks", "examples"])
def test_no_private_attribute_is_used(folder):
    """Of any object, since the source does not say which ones are an `LLM`."""
    private = [
        f"{file}:{node.lineno}: {name}"
        for file, node in nodes(folder)
        if (name := attribute_of_another_object(node)).startswith("_")
        and not (name.endswith("__") or name in NAMED_TUPLE_METHODS)
    ]
    assert private == []


def imported_names(node):
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases):
            return [f"{module}.{alias.name}" for alias in aliases]
    return []


@pytest.mark.parametrize("folder", ["infiniops_jax/cli", "benchmarks"])
def test_nothing_is_imported_from_the_engine_or_the_models(folder):
    names = [name for _, node in nodes(folder) for name in imported_names(node)]
    assert [name for name in names if name.startswith(("infiniops_jax.engine", "infiniops_jax.models"))] == []
