"""The checks that every request passes before it reaches a route."""

from fastapi.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infiniops_jax.server.access import Access
from infiniops_jax.server.errors import ApiError
from infiniops_jax.server.metrics import Metrics


class Guard:
    """ASGI middleware that checks the `Host` header and the API key, and counts responses."""

    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, count_and_send)

    def _refusal(self, path: str, headers: Headers) -> ApiError | None:
        if not self._access.accepts_host(host := headers.get("host", "")):
            message = f"The Host header must be localhost or a loopback address, got {host!r:.100}."
            return ApiError(403, message, code="invalid_host")
        if path != "/health" and not self._access.accepts_authorization(headers.get("authorization", "")):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return None
