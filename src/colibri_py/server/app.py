"""The routes."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from colibri_py.server.anthropic.requests import count_message_tokens, read_message
from colibri_py.server.body import Json, parse_body
from colibri_py.server.delivery import Delivery
from colibri_py.server.errors import ApiError, as_api_error
from colibri_py.server.guards import Guards, allow_browsers, owner_of, owners_of_keys
from colibri_py.server.intake import Intake
from colibri_py.server.metrics import CountResponses, Metrics
from colibri_py.server.openai.requests import read_chat, read_completion
from colibri_py.server.options import ServerOptions
from colibri_py.server.page import add_page_routes
from colibri_py.server.paths import PathHider
from colibri_py.server.reply import Replies
from colibri_py.server.responses.requests import read_response
from colibri_py.server.served_model import ServedModel
from colibri_py.server.worker import Worker

_T = TypeVar("_T")
Reader = Callable[[Json, ServedModel], _T]


def create_app(
    model: ServedModel, worker: Worker, options: ServerOptions, paths: PathHider
) -> FastAPI:
    owners = set(owners_of_keys(options.api_keys).values()) or {""}
    metrics = {owner: Metrics(is_only_owner=len(owners) == 1) for owner in owners}
    for each in metrics.values():
        worker.report_to(each)
    app = FastAPI(openapi_url=None)
    _add_generating_routes(app, model, worker, metrics, options, paths)
    _add_describing_routes(app, model, metrics)
    add_page_routes(app)
    app.add_middleware(Guards, options)
    app.add_middleware(allow_browsers, options)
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
    app: FastAPI,
    model: ServedModel,
    worker: Worker,
    metrics: Mapping[str, Metrics],
    options: ServerOptions,
    paths: PathHider,
) -> None:
    intake = Intake(options)

    async def read(request: Request, reader: Reader[_T], *, for_queue: bool) -> _T | ApiError:
        owners_model = model.for_owner(owner_of(request.scope))

        def prepare(body: bytearray) -> _T | ApiError:
            if for_queue:
                worker.check_room()  # It may have filled while the body came.
            try:
                return reader(parse_body(body, model.context), owners_model)
            except Exception as error:
                # Raised, it would keep the frames of the error, and all that they have parsed.
                return as_api_error(error, paths).with_traceback(None)

        if for_queue:
            worker.check_room()  # Spares holding what would be turned away.
        return await intake.take(request, prepare)

    async def answer(request: Request, reader: Reader[Replies]) -> Response:
        reply = await read(request, reader, for_queue=True)
        if isinstance(reply, ApiError):
            return reply.response(request)
        return Delivery(reply, worker, metrics[owner_of(request.scope)], options.keep_alive)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, read_chat)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, read_completion)

    @app.post("/v1/responses")
    async def respond(request: Request) -> Response:
        return await answer(request, read_response)

    @app.post("/v1/messages")
    async def message(request: Request) -> Response:
        return await answer(request, read_message)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        count = await read(request, count_message_tokens, for_queue=False)
        if isinstance(count, ApiError):
            return count.response(request)
        return JSONResponse({"input_tokens": count})


def _add_describing_routes(
    app: FastAPI, model: ServedModel, metrics: Mapping[str, Metrics]
) -> None:
    description = _describe(model)

    @app.api_route("/", methods=["GET", "HEAD"])
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def show_metrics(request: Request) -> Response:
        registry = metrics[owner_of(request.scope)].registry
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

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
        "context_length": model.context,
        "max_model_len": model.context,
    }
