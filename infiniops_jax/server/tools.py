"""Reads a chat's `tools`, and how the model is to use them."""

import reprlib
import sys
from typing import Any, NamedTuple

from infiniops_jax.server import limits
from infiniops_jax.server.errors import bad_field
from infiniops_jax.server.fields import Fields
from infiniops_jax.server.options import Options
from infiniops_jax.server.served_model import ServedModel

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class ToolUse(NamedTuple):
    tools: list[Any]  # For the chat template.
    is_forced: bool  # A grammar makes the answer one call, with no tags.
    most_calls: int


class _Function(NamedTuple):
    name: str
    parameters: dict[str, Any]
    is_strict: bool


def read_tools(fields: Fields, options: Options, model: ServedModel) -> ToolUse | None:
    """`None` if the model may call no tool. It is then shown none."""
    tools, choice = (
        fields.take("tools", list, default=[]),
        fields.take("tool_choice", str, dict, default="auto"),
    )
    most_calls = sys.maxsize if fields.take("parallel_tool_calls", bool, default=True) else 1
    if len(tools) > limits.MAX_TOOLS:
        fields.refuse("tools", f"has {len(tools):,} tools, and the limit is {limits.MAX_TOOLS}")
    functions = [_read_function(Fields(tool, f"tools[{index}]")) for index, tool in enumerate(tools)]
    if choice == "none" or (choice == "auto" and not tools):
        return None
    if tools and not model.calls_tools:
        complaint = "needs a model whose chat template asks for JSON in <tool_call> tags, as Qwen3's does"
        fields.refuse("tools", complaint, "unsupported_parameter")
    if choice != "auto":
        options.constrain("json_schema", _schema_of_one_call(_chosen(choice, functions)), "tool_choice")
        return ToolUse(tools, True, 1)
    if options.grammar_field:
        raise bad_field(options.grammar_field, 'leaves no way to call a tool. Set `tool_choice` to "none"')
    for index, function in enumerate(functions):
        if function.is_strict:
            complaint = 'holds only if `tool_choice` is "required" or names a function'
            raise bad_field(f"tools[{index}].function.strict", complaint, "unsupported_value")
    return ToolUse(tools, False, most_calls)


def _read_function(tool: Fields) -> _Function:
    tool.choice("type", "function")
    function = tool.section("function")
    name, parameters = function.require("name", str), function.take("parameters", dict)
    if parameters and parameters.get("type", "object") != "object":
        function.refuse("parameters", 'must be a schema whose type is "object"')
    return _Function(name, parameters or _NO_ARGUMENTS, function.take("strict", bool, default=False))


def _chosen(choice: Any, functions: list[_Function]) -> list[_Function]:
    match choice:
        case "required" if functions:
            return functions
        case {"type": "function", "function": {"name": name}} if any(f.name == name for f in functions):
            return [function for function in functions if function.name == name]
    expected = '"none", "auto", or with `tools` "required" or one of their functions'
    raise bad_field("tool_choice", f"must be {expected}, got {reprlib.repr(choice)}")


def _schema_of_one_call(functions: list[_Function]) -> dict[str, Any]:
    calls = []
    for index, function in enumerate(functions):
        # With an `$id`, its references to `#` mean itself. Old drafts would ignore an `$id` beside a `$ref`.
        arguments = {"type": "object", "$id": f"urn:tool:{index}"} | function.parameters
        arguments.pop("$schema", None)
        properties = {"name": {"const": function.name}, "arguments": arguments}
        calls.append({**_NO_ARGUMENTS, "properties": properties, "required": list(properties)})
    return {"anyOf": calls}
