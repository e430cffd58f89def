"""The public routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from transom.serving import http
from transom.serving.settings import ServiceSettings
from transom.spec import ModelSpec
from transom_router import openapi
from transom_router.answers import anthropic
from transom_router.answers.openai import ChatShape, CompletionShape
from transom_router.answers.responses import ResponsesShape
from transom_router.answers.shape import Answer, Shape
from transom_router.attachments import Attachments
from transom_router.bodies.anthropic import MessagesBody
from transom_router.bodies.base import Body, BodyType, parse_body
from transom_router.bodies.openai import ChatBody, ChatPrompt, CompletionBody, DetokenizeBody, TokenizeBody
from transom_router.bodies.responses import ResponsesBody
from transom_router.chat_encoder import ChatEncoder
from transom_router.dispatcher import Dispatcher
from transom_router.encoders import Encoders
from transom_router.errors import ApiError, internal_error
from transom_router.generation import Generation
from transom_router.grammar_check import GrammarCheck
from transom_router.keys import Keys
from transom_router.metrics import Metrics
from transom_router.output.choice import Choice
from transom_router.page import add_page
from transom_router.prepare import Preparer
from transom_router.reply import Reply, outcome_of
from transom_router.request_log import log_end
from transom_router.settings import RouterSettings
from transom_router.vocabulary import Vocabulary

# Parsing JSON holds the GIL, so a body may be only as large as a prompt could need.
_BODY_BYTES_PER_TOKEN, _LEAST_BODY_LIMIT, _MAX_BODY_BYTES = 64, 8 << 20, 64 << 20
_BODY_SECONDS = 120

_Asking = ChatBody | CompletionBody | MessagesBody | ResponsesBody
_Handler = Callable[[Request], Awaitable[Response]]
_GENERATING: dict[str, type[_Asking]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/messages": MessagesBody,
    "/v1/responses": ResponsesBody,
}


class Api:
    def __init__(
        self,
        name: str,
        folder: Path,
        spec: ModelSpec,
        dispatcher: Dispatcher,
        metrics: Metrics,
        settings: RouterSettings,
        service: ServiceSettings,
    ) -> None:
        self._name, self._spec, self._vocabulary = name, spec, Vocabulary(folder, spec)
        self._chats = ChatEncoder(folder, self._vocabulary)
        self._preparer = Preparer(self._vocabulary, self._chats)
        self._keys, self._grammars = Keys(settings), GrammarCheck(folder, spec.vocab_size)
        self._dispatcher, self._fleet, self._settings = dispatcher, dispatcher.fleet, settings
        self._encoders, self._queue_seconds = Encoders(self._fleet, service), service.queue_timeout
        self._started = int(time.time())
        self._in_progress = 0
        self._generations: set[Generation] = set()
        self._metrics = metrics
        metrics.in_progress.set_function(lambda: self._in_progress)

    def end_streams(self) -> None:
        for generation in self._generations:
            generation.fail(ApiError(503, "the server is shutting down", code="shutting_down"))

    def create_app(self, unready: http.Probe) -> FastAPI:
        app = http.create_app("Transom", self._metrics.registry, unhealthy=lambda: None, unready=unready)
        add_page(app)
        posts: dict[str, tuple[type[Body], _Handler]] = {
            **{path: (kind, partial(self._generate, kind)) for path, kind in _GENERATING.items()},
            "/v1/messages/count_tokens": (MessagesBody, self.count_tokens),
            "/tokenize": (TokenizeBody, self.tokenize),
            "/detokenize": (DetokenizeBody, self.detokenize),
        }
        for path, (_, handler) in posts.items():
            app.add_route(path, handler, ["POST"])
            if path.startswith("/v1/messages"):
                app.add_route(f"/anthropic{path}", handler, ["POST"])  # where Xiaomi's own API has it
        app.get("/v1/models")(self.list_models)
        app.get("/v1/models/{name:path}")(self.describe_model)
        app.get("/status")(self.status)
        kinds, gets = (
            {path: kind for path, (kind, _) in posts.items()},
            ["/v1/models", "/status", "/health", "/ready"],
        )
        document = cache(partial(openapi.describe, kinds, gets))
        app.add_route("/openapi.json", lambda request: JSONResponse(document()))
        for error in (ApiError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(error, _answer_error)
        return app

    async def list_models(self, request: Request) -> Response:
        self._keys.tenant(request)
        return JSONResponse({"object": "list", "data": [self._model_card()], "has_more": False})

    async def describe_model(self, request: Request, name: str) -> Response:
        self._keys.tenant(request)
        self._check_model(name)
        return JSONResponse(self._model_card())

    async def status(self, request: Request) -> Response:
        self._keys.require_admin(request)
        workers = [worker.status() for worker in self._fleet.workers]
        return JSONResponse({"workers": workers, "totals": self._metrics.totals()})

    async def tokenize(self, request: Request) -> Response:
        with self._admit(request) as tenant:
            body, context = await self._read(request, TokenizeBody), self._context()
            if body.prompt is not None:
                special = body.add_special_tokens
                tokens = await asyncio.to_thread(
                    self._vocabulary.encode, body.prompt, context, add_special_tokens=special
                )
            elif body.messages:
                tokens = await self._encode(request, body, tenant)
            else:
                raise ApiError(400, "give either prompt or messages", param="prompt")
        return JSONResponse({"count": len(tokens), "max_model_len": context, "tokens": tokens})

    async def count_tokens(self, request: Request) -> Response:
        with self._admit(request) as tenant:
            chat = await asyncio.to_thread((await self._read(request, MessagesBody)).translate)
            return JSONResponse({"input_tokens": len(await self._encode(request, chat, tenant))})

    async def detokenize(self, request: Request) -> Response:
        with self._admit(request):
            tokens = (await self._read(request, DetokenizeBody)).tokens
            if len(tokens) > self._spec.max_positions:
                raise ApiError(400, f"tokens: at most {self._spec.max_positions} are allowed", param="tokens")
            self._vocabulary.check_ids(tokens, "tokens")
            text = await asyncio.to_thread(self._vocabulary.decode, tokens, keep_special=True)
        return JSONResponse({"prompt": text})

    async def _encode(self, request: Request, chat: ChatPrompt, salt: str) -> list[int]:
        with closing(self._attach(request, chat, salt)) as attachments:
            await attachments.stage(request, context := self._context())
        return (await asyncio.to_thread(self._chats.encode, chat, context, attachments.inspected)).tokens

    async def _generate(self, kind: type[_Asking], request: Request) -> Response:
        arrived, cleanup, choices = time.monotonic(), ExitStack(), list[Choice]()

        def end(failure: BaseException | None) -> None:
            self._metrics.requests.labels(outcome_of(failure)).inc()
            log_end(request, failure, time.monotonic() - arrived, choices)
            cleanup.close()

        try:
            tenant = cleanup.enter_context(self._admit(request))
            asked: _Asking = await self._read(request, kind)
            body = (
                asked
                if isinstance(asked, ChatBody | CompletionBody)
                else await asyncio.to_thread(asked.translate)
            )
            self._dispatcher.check_room()  # before the work of inspecting and tokenising, and again after
            salt = tenant + body.cache_salt
            attachments = cleanup.enter_context(closing(self._attach(request, body, salt)))
            await attachments.stage(request, self._context())
            choices = await self._prepare(body, salt, attachments)
        except BaseException as error:
            end(error)
            raise
        generation = Generation(
            request.state.id, choices, attachments, self._dispatcher, self._metrics, arrived
        )
        self._generations.add(generation)
        cleanup.callback(self._generations.remove, generation)
        answer = Answer(generation.id, self._name, choices, attachments.inspected.values())
        return Reply(generation.run(), self._shape(asked, answer), body.stream, end)

    async def _prepare(
        self, body: ChatBody | CompletionBody, salt: str, attachments: Attachments
    ) -> list[Choice]:
        """If a grammar cannot be used, tools that are not strict go without their schemas."""
        if isinstance(body, ChatBody):
            chat = partial(self._preparer.chat, body, salt, self._context(), attachments.inspected)
            tries = [chat, partial(chat, is_loose=True)] if body.callable else [chat]
        else:
            tries = [partial(self._preparer.completion, body, salt, self._context())]
        for prepare in tries:
            choices = await asyncio.to_thread(prepare)
            if not choices[0].grammar or not (problem := await self._grammars.problem(choices[0].grammar)):
                return choices
        param = "response_format" if body.response_format.wanted else "tools"
        hint = "With strict set to false, keywords that cannot be enforced are ignored"
        raise ApiError(
            400, f"{param}: a schema cannot be enforced: {problem.rstrip('.')}. {hint}", param=param
        )

    def _shape(self, asked: _Asking, answer: Answer) -> Shape:
        match asked:
            case ChatBody():
                return ChatShape(answer, asked, self._vocabulary)
            case CompletionBody():
                return CompletionShape(answer, asked, self._vocabulary)
            case MessagesBody():
                return anthropic.MessagesShape(answer)
        return ResponsesShape(answer, asked)

    def _attach(self, request: Request, body: ChatPrompt | CompletionBody, salt: str) -> Attachments:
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
        return Attachments(request.state.id, parts, salt, self._encoders, self._settings, self._queue_seconds)

    @contextmanager
    def _admit(self, request: Request) -> Iterator[str]:
        """Hold one of the places for requests, and give the caller's tenant."""
        tenant = self._keys.tenant(request)
        if self._in_progress >= (limit := self._settings.max_requests):
            raise ApiError(429, f"the server is at its limit of {limit} requests", code="overloaded")
        self._in_progress += 1
        try:
            yield tenant
        finally:
            self._in_progress -= 1

    async def _read(self, request: Request, kind: type[BodyType]) -> BodyType:
        limit = min(max(self._context() * _BODY_BYTES_PER_TOKEN, _LEAST_BODY_LIMIT), _MAX_BODY_BYTES)
        limit = _MAX_BODY_BYTES if self._spec.media_kinds else limit
        try:
            raw = await http.read_body(request, limit, _BODY_SECONDS)
        except http.BodyTooLarge as error:
            raise ApiError(413, str(error), code="request_too_large") from error
        except TimeoutError as error:
            raise ApiError(408, f"the request body did not arrive within {_BODY_SECONDS} s") from error
        body = await asyncio.to_thread(parse_body, kind, raw)
        self._check_model(getattr(body, "model", None))
        return body

    def _check_model(self, name: str | None) -> None:
        if name and name != self._name:
            message = f"the model {name[:200]!r} is not served here; this server has {self._name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def _context(self) -> int:
        return self._fleet.max_context() or self._spec.max_positions

    def _model_card(self) -> dict[str, object]:
        card = {"id": self._name, "object": "model", "created": self._started, "owned_by": "transom"}
        created = datetime.fromtimestamp(self._started, UTC).isoformat()
        anthropics = {"type": "model", "display_name": self._name, "created_at": created}
        return card | anthropics | {"max_model_len": self._context()}


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    if isinstance(error, ClientDisconnect):
        error = ApiError(408, "the client left")
    if not isinstance(error, ApiError):
        error = internal_error()
    return error.response(anthropic.error_body(error) if "/v1/messages" in request.url.path else error.body())
