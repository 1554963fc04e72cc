"""JSON, as a whole response or as a server-sent event."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

# Only ASCII is written, since some clients split a stream at Unicode's line separators too.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
LAST_EVENT = "data: [DONE]\n\n"


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def event(content: Any) -> str:
    return f"data: {to_json(content)}\n\n"
