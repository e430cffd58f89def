"""The public routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from transom.serving import http
from transom.serving.settings import ServiceSettings
from transom.spec import ModelSpec
from transom_router.attachments import Attachments
from transom_router.dispatcher import Dispatcher
from transom_router.encoders import Encoders
from transom_router.errors import ApiError
from transom_router.generation import Generation
from transom_router.metrics import Metrics
from transom_router.openai_format import OpenAIFormat
from transom_router.prepare import prepare_choices
from transom_router.reply import Reply, outcome_of
from transom_router.schemas import (
    BodyType,
    ChatBody,
    ChatPrompt,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
    parse_body,
)
from transom_router.settings import RouterSettings
from transom_router.vocabulary import Vocabulary

# Parsing JSON holds the GIL, so a body may be only as large as a prompt could need.
_BODY_BYTES_PER_TOKEN, _LEAST_BODY_LIMIT, _MAX_BODY_BYTES = 64, 8 << 20, 64 << 20
_BODY_SECONDS = 120


class Api:
    def __init__(
        self,
        name: str,
        spec: ModelSpec,
        vocabulary: Vocabulary,
        dispatcher: Dispatcher,
        settings: RouterSettings,
        service: ServiceSettings,
    ) -> None:
        self._name, self._spec, self._vocabulary = name, spec, vocabulary
        self._dispatcher, self._fleet, self._settings = dispatcher, dispatcher.fleet, settings
        self._encoders, self._queue_seconds = Encoders(self._fleet, service), service.queue_timeout
        self._started = int(time.time())
        self._in_progress = 0
        self._metrics = Metrics(dispatcher)
        self._metrics.in_progress.set_function(lambda: self._in_progress)

    def create_app(self) -> FastAPI:
        app = http.create_app(
            "Transom", self._metrics.registry, unhealthy=lambda: None, unready=self._fleet.unready
        )
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.complete)
        app.get("/v1/models")(self.list_models)
        app.get("/v1/models/{name:path}")(self.describe_model)
        app.post("/tokenize", dependencies=[Depends(self._hold_a_place)])(self.tokenize)
        app.post("/detokenize", dependencies=[Depends(self._hold_a_place)])(self.detokenize)
        app.get("/status")(self.status)
        for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _answer_error)
        return app

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody)

    async def list_models(self, request: Request) -> Response:
        self._authorise(request)
        return JSONResponse({"object": "list", "data": [self._model_card()]})

    async def describe_model(self, request: Request, name: str) -> Response:
        self._authorise(request)
        self._check_model(name)
        return JSONResponse(self._model_card())

    async def tokenize(self, request: Request) -> Response:
        body = await self._read(request, TokenizeBody)
        self._check_model(body.model)
        vocabulary, context = self._vocabulary, self._context()
        if body.prompt is not None:
            special = body.add_special_tokens
            tokens = await asyncio.to_thread(
                vocabulary.encode, body.prompt, context, add_special_tokens=special
            )
        elif body.messages:
            with closing(self._attach(body, "")) as attachments:
                await http.while_connected(request, attachments.stage(context))
            tokens, _ = await asyncio.to_thread(vocabulary.encode_chat, body, context, attachments.inspected)
        else:
            raise ApiError(400, "give either prompt or messages", param="prompt")
        return JSONResponse({"count": len(tokens), "max_model_len": context, "tokens": tokens})

    async def detokenize(self, request: Request) -> Response:
        body = await self._read(request, DetokenizeBody)
        self._check_model(body.model)
        self._vocabulary.check_ids(body.tokens, "tokens")
        if len(body.tokens) > self._spec.max_positions:
            raise ApiError(400, f"tokens: at most {self._spec.max_positions} are allowed", param="tokens")
        return JSONResponse(
            {"prompt": await asyncio.to_thread(self._vocabulary.decode, body.tokens, keep_special=True)}
        )

    async def status(self, request: Request) -> Response:
        self._authorise(request)
        return JSONResponse({"workers": [worker.status() for worker in self._fleet.workers]})

    async def _generate(self, request: Request, kind: type[ChatBody | CompletionBody]) -> Response:
        arrived, context, cleanup = time.monotonic(), self._context(), ExitStack()

        def end(outcome: str) -> None:
            self._in_progress -= 1
            self._metrics.requests.labels(outcome).inc()
            cleanup.close()

        self._in_progress += 1
        try:
            self._check_request_limit()
            body: ChatBody | CompletionBody = await self._read(request, kind)
            self._check_model(body.model)
            self._dispatcher.check_room()  # before the work of inspecting and tokenising, and again after
            attachments = cleanup.enter_context(closing(self._attach(body, body.cache_salt)))
            await http.while_connected(request, attachments.stage(context))
            inspected = attachments.inspected
            choices = await asyncio.to_thread(prepare_choices, body, self._vocabulary, context, inspected)
        except ClientDisconnect:
            end("cancelled")
            raise
        except BaseException as error:
            end(outcome_of(error) if isinstance(error, ApiError) else "failed")
            raise
        generation = Generation(choices, attachments, self._dispatcher, self._metrics, arrived)
        shape = OpenAIFormat(body, self._name, generation.id, choices, inspected.values())
        return Reply(generation.run(), shape, body.stream, end)

    def _attach(self, body: ChatPrompt | CompletionBody, salt: str) -> Attachments:
        parts = body.media() if isinstance(body, ChatPrompt) else []
        if len(parts) > (limit := self._settings.max_media_items):
            message = (
                f"the request has {len(parts)} media items, over the limit of {limit} (--max-media-items)"
            )
            raise ApiError(400, message, param="messages")
        for name, part in parts:
            if part.kind not in self._spec.media_kinds:
                raise ApiError(
                    400, f"{name}: this model takes no {part.kind}", param=name, code="invalid_media"
                )
        return Attachments(parts, salt, self._encoders, self._settings, self._queue_seconds)

    async def _hold_a_place(self) -> AsyncIterator[None]:
        self._in_progress += 1
        try:
            self._check_request_limit()
            yield
        finally:
            self._in_progress -= 1

    def _check_request_limit(self) -> None:
        if self._in_progress > (limit := self._settings.max_requests):
            raise ApiError(429, f"the server is at its limit of {limit} requests", code="overloaded")

    async def _read(self, request: Request, kind: type[BodyType]) -> BodyType:
        self._authorise(request)
        limit = min(max(self._context() * _BODY_BYTES_PER_TOKEN, _LEAST_BODY_LIMIT), _MAX_BODY_BYTES)
        limit = _MAX_BODY_BYTES if self._spec.media_kinds else limit
        try:
            raw = await http.read_body(request, limit, _BODY_SECONDS)
            return await asyncio.to_thread(parse_body, kind, raw)
        except http.BodyTooLarge as error:
            raise ApiError(413, str(error), code="request_too_large") from error
        except (TimeoutError, ClientDisconnect) as error:
            raise ApiError(408, f"the request body did not arrive within {_BODY_SECONDS} s") from error

    def _authorise(self, request: Request) -> None:
        if self._settings.api_key and not http.has_bearer_token(request, self._settings.api_key):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def _check_model(self, name: str | None) -> None:
        if name and name != self._name:
            message = f"the model {name[:200]!r} is not served here; this server has {self._name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def _context(self) -> int:
        return self._fleet.max_context() or self._spec.max_positions

    def _model_card(self) -> dict[str, object]:
        card = {"id": self._name, "object": "model", "created": self._started, "owned_by": "transom"}
        return card | {"max_model_len": self._context()}


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    if not isinstance(error, ApiError):
        error = ApiError(500, "an internal error occurred; the router's log has the details")
    return error.response()
