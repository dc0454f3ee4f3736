"""The routes."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from colibri_py.server.anthropic_requests import count_message_tokens, read_message
from colibri_py.server.body import Json, parse_body, read_body
from colibri_py.server.delivery import Delivery
from colibri_py.server.errors import ApiError, as_api_error
from colibri_py.server.guards import Guards
from colibri_py.server.metrics import CountResponses, Metrics
from colibri_py.server.openai_requests import read_chat, read_completion
from colibri_py.server.options import ServerOptions
from colibri_py.server.reply import Reply
from colibri_py.server.served_model import ServedModel
from colibri_py.server.worker import Worker

_T = TypeVar("_T")
Reader = Callable[[Json, ServedModel], _T]


def create_app(
    model: ServedModel, worker: Worker, metrics: Metrics, options: ServerOptions
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    _add_generating_routes(app, model, worker, options)
    _add_describing_routes(app, model, metrics)
    app.add_middleware(Guards, options)
    app.add_middleware(CountResponses, metrics)

    @app.exception_handler(ApiError)
    async def refuse(request: Request, error: ApiError) -> Response:
        return error.response(request)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.scope['path']}: {error.detail}"
        response = ApiError(error.status_code, message).response(request)
        response.headers.update(error.headers or {})
        return response

    return app


def _add_generating_routes(
    app: FastAPI, model: ServedModel, worker: Worker, options: ServerOptions
) -> None:
    def prepare(body: bytearray, reader: Reader[_T]) -> _T:
        try:
            return reader(parse_body(body), model)
        except Exception as error:
            raise as_api_error(error) from None

    async def answer(request: Request, reader: Reader[Reply]) -> Response:
        body = await read_body(request, options.max_body)
        worker.check_room()  # Spares tokenizing what would be turned away.
        reply = await run_in_threadpool(prepare, body, reader)
        return Delivery(reply, worker, options.keep_alive)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, read_chat)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, read_completion)

    @app.post("/v1/messages")
    async def message(request: Request) -> Response:
        return await answer(request, read_message)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Json:
        body = await read_body(request, options.max_body)
        return {"input_tokens": await run_in_threadpool(prepare, body, count_message_tokens)}


def _add_describing_routes(app: FastAPI, model: ServedModel, metrics: Metrics) -> None:
    description = _describe(model)

    @app.api_route("/", methods=["GET", "HEAD"])
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models() -> Json:
        page = {"has_more": False, "first_id": model.name, "last_id": model.name}
        return {"object": "list", "data": [description], **page}

    @app.get("/v1/models/{name:path}")
    async def show_model() -> Json:
        return description


def _describe(model: ServedModel) -> Json:
    """The two APIs share this route, so it has the fields of both."""
    return {
        "id": model.name,
        "object": "model",
        "created": model.loaded_at,
        "owned_by": "colibri",
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(model.loaded_at, UTC).isoformat(),
        "max_input_tokens": model.context,
    }
