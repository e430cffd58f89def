"""Sends a generation to its client, and stops it when the client leaves."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing

import msgspec
from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from transom.serving.http import DIRECT_SEND, STALLED_READER_SECONDS, client_gone
from transom_router.apis.common.shape import Shape
from transom_router.errors import ApiError, internal_error
from transom_router.generation.choice import Delta
from transom_router.request.base import Json
from transom_router.request.spool import Spool

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
KEEP_ALIVE_SECONDS = 15  # proxies cut a response that is silent for a minute
_STALL_CHECK_SECONDS = 10
_MOST_HELD_SCORES = 1 << 20
_MOST_QUICK_ENTRIES = 2048  # more tokens or scores are shaped in a thread, so that other streams go on


def outcome_of(error: BaseException | None) -> str:
    if error is None:
        return "ok"
    if isinstance(error, ClientDisconnect):
        return "cancelled"
    return "refused" if isinstance(error, ApiError) and error.status < 500 else "failed"


class Refusal(Response):
    """The client gets all of the answer at once. The server learns of its end after `linger`."""

    def __init__(self, answer: Response, linger: Callable[[Request], Awaitable[None]]) -> None:
        super().__init__()
        self._answer, self._linger = answer, linger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answer
        await send(
            {"type": "http.response.start", "status": answer.status_code, "headers": answer.raw_headers}
        )
        await send({"type": "http.response.body", "body": answer.body, "more_body": True})
        await self._linger(Request(scope, receive))  # the handler of a crash is given one that cannot read
        await send({"type": "http.response.body"})


class SpooledReply(StreamingResponse):
    """JSON that may be large. It waits in its spool, and not in memory, for a client that is slow to read."""

    def __init__(self, answer: Spool, on_end: Callable[[], None]) -> None:
        headers = {"content-length": str(answer.size), "content-type": "application/json"}
        super().__init__(answer.chunks(range(answer.size)), headers=headers)
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._on_end()


class Reply(Response):
    """Headers wait for the first token or keep-alive, so that a failure before it is an error status."""

    def __init__(
        self,
        start: Callable[[], Awaitable[tuple[Shape, AsyncGenerator[list[Delta], None]]]],
        is_stream: Callable[[], Awaitable[bool]],
        shape: Shape,
        on_end: Callable[[BaseException | None], None],
    ) -> None:
        """`shape` serves until `start` has given the request's own."""
        super().__init__()
        self._start, self._is_stream, self._shape, self._on_end = start, is_stream, shape, on_end
        self._streaming = self._scores_prompt = False
        self._sending_since, self._silent_since = math.inf, time.monotonic()
        self._failure: BaseException | None = ClientDisconnect()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(self._answer(scope, receive, send))
                watching = tasks.create_task(client_gone(receive))
                keeping = tasks.create_task(self._keep_alive(send))
                # A timer for each send would cost more than the send. The server closes a connection whose
                # response is left unfinished.
                while not (answering.done() or watching.done() or self._has_stalled()):
                    await asyncio.wait(
                        [answering, watching],
                        timeout=_STALL_CHECK_SECONDS,
                        return_when=asyncio.FIRST_COMPLETED,
                    )
                for task in (answering, watching, keeping):
                    task.cancel()
        finally:
            self._on_end(self._failure)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._shape, batches = await self._start()
            self._scores_prompt = any(c.prompt_logprobs is not None for c in self._shape.answer.choices)
            async with aclosing(batches):
                if await self._is_stream():
                    await self._stream_answer(batches, scope, send)
                else:
                    await self._whole_answer(batches, scope, receive, send)
        except Exception as cause:
            if not isinstance(cause, ApiError):
                logger.exception("an answer failed")
            self._failure = error = cause if isinstance(cause, ApiError) else internal_error()
            self._sending_since = time.monotonic()
            if self._streaming or (self._shape.streams(error) and await self._is_stream()):
                await self._begin_stream(send)
                await self._end_stream(send, self._lines(self._shape.failure(error)))
            else:
                await error.response(self._shape.refusal(error))(scope, receive, send)

    async def _keep_alive(self, send: Send) -> None:
        while True:
            while (left := self._silent_since + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(left)
            self._silent_since = time.monotonic()
            if await self._is_stream() and self._sending_since == math.inf:
                lines = self._lines(self._shape.keep_alive()) or b": keep-alive\n\n"
                await self._begin_stream(send)
                await send({"type": "http.response.body", "body": lines, "more_body": True})

    async def _stream_answer(self, batches: AsyncIterator[list[Delta]], scope: Scope, send: Send) -> None:
        send_body = scope.get(DIRECT_SEND, send)
        async for batch in batches:
            self._sending_since = now = time.monotonic()
            is_quick = self._is_quick(batch)
            lines = self._events(batch) if is_quick else await asyncio.to_thread(self._events, batch)
            if not self._streaming:
                await self._begin_stream(send)
            if lines:  # there are none while the parser holds text back
                self._silent_since = now
                await send_body({"type": "http.response.body", "body": lines, "more_body": True})
            self._sending_since = math.inf
        self._failure = None
        done = b"" if self._shape.names_events else b"data: [DONE]\n\n"
        await self._end_stream(send, self._lines(self._shape.closing()) + done)

    async def _begin_stream(self, send: Send) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def _end_stream(self, send: Send, lines: bytes) -> None:
        self._sending_since = time.monotonic()
        await send({"type": "http.response.body", "body": lines})

    async def _whole_answer(
        self, batches: AsyncIterator[list[Delta]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        deltas, scores = list[Delta](), 0
        async for batch in batches:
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
