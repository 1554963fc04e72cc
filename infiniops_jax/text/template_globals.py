"""What transformers gives to the authors of chat templates, beyond plain Jinja."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.utils

from infiniops_jax.text.template_budget import Budget


class Generation(jinja2.ext.Extension):
    """The tag `{% generation %}`, which marks the assistant's words for trainers. Here it opens a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def to_json(
    budget: Budget,
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    budget.expect(indent if isinstance(indent, int) else 0)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    if indent is None and separators is None:
        return encoder.encode(value)
    return budget.join(encoder.iterencode(value))  # Those two repeat for each item.


class _Dict:
    """The class `dict` would let a template call `dict.update` on a message."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Iterable[Any], value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(jinja2.utils.Namespace):
    """A `namespace` that refuses attributes such as `__html__`, which Python and Jinja would call."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        jinja2.utils.Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.sandbox.SecurityError(f"a namespace's names cannot begin with '_', got {name!r}")
        jinja2.utils.Namespace.__setitem__(self, name, value)

    def __repr__(self) -> str:
        return "<Namespace>"  # What it holds can change, so a budget cannot know its size.


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    if len(pattern) > 1000:  # A field may ask for any width.
        raise ValueError(f"`strftime_now` takes a pattern of up to 1,000 characters, got {len(pattern):,}")
    return datetime.now().strftime(pattern)


GLOBALS = {
    "dict": _Dict(),
    "namespace": _Namespace,
    "raise_exception": _raise_exception,
    "strftime_now": _strftime_now,
}
