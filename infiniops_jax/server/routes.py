"""The routes."""

from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from infiniops_jax.server.access import Access
from infiniops_jax.server.admission import OpenRequests
from infiniops_jax.server.chat import read_chat
from infiniops_jax.server.completions import read_completion
from infiniops_jax.server.encoding import json_response
from infiniops_jax.server.errors import ApiError
from infiniops_jax.server.exchange import Exchange, Resources
from infiniops_jax.server.guard import Guard
from infiniops_jax.server.metrics import Metrics
from infiniops_jax.server.served_model import ServedModel

_WORKERS = 16  # So many slow templates or schemas may be under way before another request waits for one.


class Routes:
    """The ASGI application. It is healthy, and takes requests, once `model` is set."""

    def __init__(self, access: Access, max_open_requests: int) -> None:
        self.model: ServedModel | None = None
        open_requests = OpenRequests(max_open_requests)
        self._metrics = Metrics(
            lambda: open_requests.count, lambda: self.model.llm.stats() if self.model else None
        )
        workers = ThreadPoolExecutor(_WORKERS, "infiniops-request")
        self._resources = Resources(open_requests, workers, self._metrics)

        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.get("/health")(self._health)
        app.get("/metrics")(self._scrape)
        app.get("/v1/models")(self._models)
        app.get("/v1/models/{name:path}")(self._one_model)
        # As plain routes, which spares each request FastAPI's search for dependencies.
        app.add_route("/v1/completions", self._complete, ["POST"])
        app.add_route("/v1/chat/completions", self._chat, ["POST"])
        for kind in (ApiError, HTTPException, Exception):
            app.add_exception_handler(kind, _error_response)
        self.app = Guard(app, access, self._metrics)

    async def _health(self) -> Response:
        self._ready_model()
        return json_response({"status": "ok"})

    async def _scrape(self) -> Response:
        return self._metrics.response()

    async def _models(self) -> Response:
        return json_response({"object": "list", "data": [self._ready_model().card()]})

    async def _one_model(self, name: str) -> Response:
        model = self._ready_model()
        model.require_name(name)
        return json_response(model.card())

    async def _complete(self, _: Request) -> Response:
        return Exchange(read_completion, self._ready_model(), self._resources)

    async def _chat(self, _: Request) -> Response:
        return Exchange(read_chat, self._ready_model(), self._resources)

    def _ready_model(self) -> ServedModel:
        if self.model is None:
            message = "The model is still loading or warming up."
            raise ApiError(503, message, code="warming_up", headers={"Retry-After": "5"})
        return self.model


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case HTTPException(status_code=status, detail=detail, headers=headers):
            message = f"{detail}: {request.method} {request.scope['path']:.100}"
            return ApiError(status, message, headers=headers).response()
    return ApiError(500, "The server has failed. Its log says why.", code="internal_error").response()
