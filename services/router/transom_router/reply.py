"""Sends a generation to its client, and stops it when the client leaves."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing

import msgspec
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from transom.serving.http import DIRECT_SEND, STALLED_READER_SECONDS, client_gone
from transom_router.answers.shape import Shape
from transom_router.bodies.base import Json
from transom_router.errors import ApiError, internal_error
from transom_router.output.choice import Delta

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_STALL_CHECK_SECONDS = 10
_MOST_HELD_SCORES = 1 << 20
_MOST_QUICK_ENTRIES = 2048  # more tokens or scores are shaped in a thread, so that other streams go on


def outcome_of(error: BaseException | None) -> str:
    if error is None:
        return "ok"
    if isinstance(error, ClientDisconnect):
        return "cancelled"
    return "refused" if isinstance(error, ApiError) and error.status < 500 else "failed"


class Reply(Response):
    """Headers wait for the first token, so that a failure before it is an error status."""

    def __init__(
        self,
        batches: AsyncGenerator[list[Delta], None],
        shape: Shape,
        stream: bool,
        on_end: Callable[[BaseException | None], None],
    ) -> None:
        super().__init__()
        self._batches, self._shape, self._stream, self._on_end = batches, shape, stream, on_end
        self._streaming, self._sending_since = False, math.inf
        self._scores_prompt = any(choice.prompt_logprobs is not None for choice in shape.answer.choices)
        self._failure: BaseException | None = ClientDisconnect()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(self._answer(scope, receive, send))
                watching = tasks.create_task(client_gone(receive))
                # A timer for each send would cost more than the send. The server closes a connection whose
                # response is left unfinished.
                while not (answering.done() or watching.done() or self._has_stalled()):
                    await asyncio.wait(
                        [answering, watching],
                        timeout=_STALL_CHECK_SECONDS,
                        return_when=asyncio.FIRST_COMPLETED,
                    )
                answering.cancel()
                watching.cancel()
        finally:
            self._on_end(self._failure)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._batches):
                await (self._stream_answer if self._stream else self._whole_answer)(scope, receive, send)
        except Exception as cause:
            if not isinstance(cause, ApiError):
                logger.exception("an answer failed")
            self._failure = error = cause if isinstance(cause, ApiError) else internal_error()
            if self._streaming:
                await self._end_stream(send, self._lines(self._shape.failure(error)))
            else:
                await error.response(self._shape.refusal(error))(scope, receive, send)

    async def _stream_answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        send_body = scope.get(DIRECT_SEND, send)
        async for batch in self._batches:
            is_quick = self._is_quick(batch)
            lines = self._events(batch) if is_quick else await asyncio.to_thread(self._events, batch)
            if not self._streaming:
                self._streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            self._sending_since = time.monotonic()
            await send_body({"type": "http.response.body", "body": lines, "more_body": True})
            self._sending_since = math.inf
        self._failure = None
        done = b"" if self._shape.names_events else b"data: [DONE]\n\n"
        await self._end_stream(send, self._lines(self._shape.closing()) + done)

    async def _end_stream(self, send: Send, lines: bytes) -> None:
        self._sending_since = time.monotonic()
        await send({"type": "http.response.body", "body": lines})

    async def _whole_answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        deltas, scores = list[Delta](), 0
        async for batch in self._batches:
            deltas += batch
            if (scores := scores + _scores(batch)) > _MOST_HELD_SCORES:
                message = f"an answer with over {_MOST_HELD_SCORES} log probabilities must be streamed"
                raise ApiError(400, message, param="logprobs")
        self._failure = None
        body = self._whole(deltas) if self._is_quick(deltas) else await asyncio.to_thread(self._whole, deltas)
        await Response(body, media_type="application/json")(scope, receive, send)

    def _is_quick(self, deltas: Sequence[Delta]) -> bool:
        return not self._scores_prompt and len(deltas) + _scores(deltas) <= _MOST_QUICK_ENTRIES

    def _whole(self, deltas: Sequence[Delta]) -> bytes:
        return msgspec.json.encode(self._shape.whole(deltas))

    def _events(self, deltas: Sequence[Delta]) -> bytes:
        return self._lines(self._shape.events(deltas))

    def _lines(self, events: Iterable[Json]) -> bytes:
        if self._shape.names_events:
            return b"".join(
                b"event: %b\ndata: %b\n\n" % (e["type"].encode(), _one_line_json(e)) for e in events
            )
        return b"".join([b"data: %b\n\n" % _one_line_json(event) for event in events])

    def _has_stalled(self) -> bool:
        return time.monotonic() - self._sending_since > STALLED_READER_SECONDS


def _scores(deltas: Iterable[Delta]) -> int:
    count = 0
    for delta in deltas:
        for score in delta.scores:
            count += 1 + len(score.top)
    return count


def _one_line_json(event: Json) -> bytes:
    """Some clients split a stream at Unicode's line separators too, which JSON leaves bare."""
    encoded = msgspec.json.encode(event)
    if not encoded.isascii():
        for separator in "\x85\u2028\u2029":
            encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return encoded
