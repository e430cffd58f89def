"""Sends a generation to its client, and stops it when the client leaves."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from transom.serving.http import client_gone
from transom_router.choice import Delta
from transom_router.errors import ApiError
from transom_router.openai_format import Json, OpenAIFormat

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_STALLED_READER_SECONDS = 300


def outcome_of(error: ApiError) -> str:
    return "refused" if error.status < 500 else "failed"


class Reply(Response):
    """Headers wait for the first token, so that a failure before it is an error status."""

    def __init__(
        self,
        batches: AsyncGenerator[list[Delta], None],
        shape: OpenAIFormat,
        stream: bool,
        on_end: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._batches, self._shape, self._stream, self._on_end = batches, shape, stream, on_end
        self._streaming = False
        self._outcome = "cancelled"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(self._answer(scope, receive, send))
                watching = tasks.create_task(client_gone(receive))
                await asyncio.wait([answering, watching], return_when=asyncio.FIRST_COMPLETED)
                answering.cancel()
                watching.cancel()
        except* TimeoutError:
            pass  # the server closes a connection whose response is unfinished
        finally:
            self._on_end(self._outcome)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        deltas: list[Delta] = []
        try:
            async with aclosing(self._batches) as batches:
                async for batch in batches:
                    if self._stream:
                        await self._send_events(send, self._shape.chunks(batch))
                    else:
                        deltas += batch
        except ApiError as error:
            self._outcome = outcome_of(error)
            if self._streaming:
                await self._send_events(send, [error.body()], last=True)
            else:
                await error.response()(scope, receive, send)
            return
        self._outcome = "ok"
        if self._stream:
            await self._send_events(send, self._shape.closing_chunks(), last=True)
        else:
            body = msgspec.json.encode(self._shape.whole(deltas))
            await Response(body, media_type="application/json")(scope, receive, send)

    async def _send_events(self, send: Send, events: Iterable[Json], *, last: bool = False) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        body = b"".join(b"data: %b\n\n" % _one_line_json(event) for event in events)
        if last and self._outcome == "ok":
            body += b"data: [DONE]\n\n"
        async with asyncio.timeout(_STALLED_READER_SECONDS):
            await send({"type": "http.response.body", "body": body, "more_body": not last})


def _one_line_json(event: Json) -> bytes:
    """Some clients split a stream at Unicode's line separators too, which JSON leaves bare."""
    encoded = msgspec.json.encode(event)
    if not encoded.isascii():
        for separator in "\x85\u2028\u2029":
            encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return encoded
