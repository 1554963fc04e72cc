"""Parses JSON that comes from users' files."""

import json
from typing import Any

MAX_NESTING = 100
_TOO_DEEP = f"JSON lists and objects may be nested at most {MAX_NESTING} deep, and this goes deeper"


def parse_json(data: str | bytes) -> Any:
    """`json.loads`, with a limit on nesting that also keeps later walks over the value off Python's limit."""
    try:
        value = json.loads(data)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, list | dict)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, list | dict)
        ]
        if not level:
            return value
    raise ValueError(_TOO_DEEP)
