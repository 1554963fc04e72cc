"""Runs a chat template. It comes with the checkpoint, so it is not trusted.

Jinja's sandbox keeps a template away from Python's internals. This one also shows a `Budget` each
iteration of a loop, each call and each value that the template makes.
"""

from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import lru_cache, wraps
from types import GeneratorType
from typing import Any, NamedTuple

import jinja2
import jinja2.ext
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes

from infiniops_jax.text.template_budget import Budget, OverBudgetError
from infiniops_jax.text.template_globals import GLOBALS, Generation, to_json

MAX_TEMPLATE_CHARACTERS = 250_000

Mask = Callable[[str], str]

_SEARCHES = {
    *("count", "find", "index", "partition", "replace", "split", "startswith", "removeprefix"),
    *("rfind", "rindex", "rpartition", "rsplit", "endswith", "removesuffix"),
}


class _Render(NamedTuple):
    """The state of the render in progress."""

    budget: Budget
    mask: Mask | None


# Jinja tries filters on constants as it compiles. This is unset then, so they fail and wait for the render.
_RENDER: ContextVar[_Render] = ContextVar("render")


def render(source: str, variables: Mapping[str, Any], budget: Budget, mask: Mask | None = None) -> str:
    """`variables` must be plain data.

    If their strings went through `mask`, the strings that the template looks for in them do too, so that
    it takes the same branches as without the mask.
    """
    template = _compile(source)
    outer = _RENDER.set(_Render(budget, mask))
    try:
        return template.render(variables)
    finally:
        _RENDER.reset(outer)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    if len(source) > MAX_TEMPLATE_CHARACTERS:
        raise OverBudgetError(f"has {len(source):,} characters, and the limit is {MAX_TEMPLATE_CHARACTERS:,}")
    sandbox = _Sandbox()
    return sandbox.from_string(_AddChecks().visit(sandbox.parse(source)).set_environment(sandbox))


def _budget() -> Budget:
    return _RENDER.get().budget


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's immutable sandbox, with each operation checked against the budget."""

    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self) -> None:
        extensions = [jinja2.ext.loopcontrols, Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        del self.globals["lipsum"]
        self.globals.update(GLOBALS)
        filters = self.filters | {"tojson": lambda *args, **kwargs: to_json(_budget(), *args, **kwargs)}
        self.filters = {name: _checked(name, function) for name, function in filters.items()}
        self.filters |= {"_admit": _admit, "_write": _write, "_compared": _compared, "_concat": _concat}
        self.tests = {name: _checked(name, function) for name, function in self.tests.items()}

    def concat(self, texts: Iterable[str]) -> str:  # type: ignore[override]
        return _budget().join(texts)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # A chat has no use for bytes, and some codecs take quadratic time.
        return attr not in ("encode", "to_bytes") and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _budget().tick()
        return super().getitem(obj, argument)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        budget = _budget()
        budget.expect_operator(operator, left, right)
        return budget.admit(super().call_binop(context, operator, left, right))

    def call(self, context: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        budget = _budget()
        budget.admit(args)
        if isinstance(text := getattr(function, "__self__", None), str):
            # Jinja passes a loop's variables under names that begin with an underscore.
            named = [value for name, value in kwargs.items() if not name.startswith("_")]
            args = _checked_arguments(function.__name__, text, args, named)
            if function.__name__ == "join" and args:
                args = (_joinable(args[0], text), *args[1:])
        return budget.admit(super().call(context, function, *args, **kwargs))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if (sandboxed := super().wrap_str_format(value)) is None:
            return None

        def checked(*args: Any, **kwargs: Any) -> str:
            fields = args[0] if value.__name__ == "format_map" and args else kwargs
            _TrialFormatter(self).vformat(value.__self__, args, fields)
            return sandboxed(*args, **kwargs)

        return checked


class _TrialFormatter(jinja2.sandbox.SandboxedFormatter):
    """A formatter that stops at the field that would make the text too long."""

    _length = 0

    def format_field(self, value: Any, format_spec: str) -> str:
        widths = "".join(character if character.isdecimal() else " " for character in format_spec)
        _budget().expect(self._length + sum(map(int, widths.split())))
        text = super().format_field(value, format_spec)
        self._length += len(text)
        return text


def _checked(name: str, function: Any) -> Callable[..., Any]:
    """A filter or a test that keeps to the budget."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes some of them its context first.

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        budget, subject, rest = _budget(), args[first], args[first + 1 :]
        if name == "replace":  # Its checks need to know which argument is which.
            rest = (*rest, *(kwargs.pop(key) for key in ("old", "new") if key in kwargs))
        rest = _checked_arguments(name, subject, rest, kwargs.values())
        if name == "join":
            subject = _joinable(subject, rest[0] if rest else kwargs.get("d", ""))
        elif name == "sum":
            subject = budget.admit_each(subject)  # Lists add up in quadratic time.
        result = function(*args[:first], subject, *rest, **kwargs)
        return budget.admit_each(result) if isinstance(result, GeneratorType) else budget.admit(result)

    return checked


def _checked_arguments(
    name: str, subject: Any, args: tuple[Any, ...], named: Iterable[Any]
) -> tuple[Any, ...]:
    budget, mask = _RENDER.get()
    is_search = name in _SEARCHES and args and isinstance(subject, str)
    # A text that has the sought string as it stands is the template's own.
    if mask and is_search and not (isinstance(args[0], str) and args[0] in subject):
        args = (_compared(args[0]), *args[1:])
    budget.expect_call(name, subject, [*args, *named])
    return args


def _joinable(items: Iterable[Any], separator: Any) -> list[Any]:
    budget = _budget()
    listed = list(budget.admit_each(items))
    budget.expect(len(listed) * budget.size(separator))
    return listed


def _admit(value: Any) -> Any:
    return _budget().admit(value)


def _write(value: Any) -> str:
    budget = _budget()
    return budget.write(value if isinstance(value, str) else str(budget.admit(value)))


def _concat(values: list[Any]) -> str:
    return _budget().join(map(str, values))


def _compared(value: Any) -> Any:
    budget, mask = _RENDER.get()
    budget.tick()
    if mask and isinstance(value, list | tuple):
        items = [mask(item) if isinstance(item, str) else item for item in value]
        return items if isinstance(value, list) else tuple(items)
    return mask(value) if mask and isinstance(value, str) else value


class _AddChecks(jinja2.visitor.NodeTransformer):
    """A rewrite that adds a filter wherever Jinja would compile to plain Python, unseen by the sandbox."""

    def visit(self, node: Any, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        match node:
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_through("_admit", nodes.Const(None))))
                node.test = node.test and _through("_admit", node.test)
            case nodes.Output():
                node.nodes = [_through("_write", child) for child in node.nodes]
            case nodes.Compare() | nodes.Operand():
                node.expr = _through("_compared", node.expr)
            case nodes.Concat():
                return _through("_concat", nodes.List(node.nodes))
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load") | nodes.Getitem(arg=nodes.Slice()):
                return _through("_admit", node)
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)
