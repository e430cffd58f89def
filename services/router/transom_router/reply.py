"""Sends a generation to its client, and stops it when the client leaves."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing

import msgspec
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from transom.serving.http import STALLED_READER_SECONDS, client_gone
from transom_router.answers.shape import Shape
from transom_router.bodies.base import Json
from transom_router.errors import ApiError
from transom_router.output.choice import Delta

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MOST_HELD_SCORES = 1 << 20
_MOST_QUICK_ENTRIES = 2048  # more tokens or scores are shaped in a thread, so that other streams go on


def outcome_of(error: BaseException) -> str:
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
        shape, deltas, scores = self._shape, list[Delta](), 0
        try:
            async with aclosing(self._batches) as batches:
                async for batch in batches:
                    if self._stream:
                        await self._send(send, await self._write(self._events, batch))
                    else:
                        deltas += batch
                        if (scores := scores + _scores(batch)) > _MOST_HELD_SCORES:
                            message = (
                                f"an answer with over {_MOST_HELD_SCORES} log probabilities must be streamed"
                            )
                            raise ApiError(400, message, param="logprobs")
        except ApiError as error:
            self._outcome = outcome_of(error)
            if self._streaming:
                await self._send(send, self._lines(shape.failure(error)), last=True)
            else:
                await error.response(shape.refusal(error))(scope, receive, send)
            return
        self._outcome = "ok"
        if self._stream:
            done = b"" if shape.names_events else b"data: [DONE]\n\n"
            await self._send(send, self._lines(shape.closing()) + done, last=True)
        else:
            body = await self._write(lambda all_deltas: msgspec.json.encode(shape.whole(all_deltas)), deltas)
            await Response(body, media_type="application/json")(scope, receive, send)

    async def _write(self, write: Callable[[Sequence[Delta]], bytes], deltas: Sequence[Delta]) -> bytes:
        choices = self._shape.answer.choices
        if len(deltas) + _scores(deltas) > _MOST_QUICK_ENTRIES or choices[0].prompt_logprobs is not None:
            return await asyncio.to_thread(write, deltas)
        return write(deltas)

    def _events(self, deltas: Sequence[Delta]) -> bytes:
        return self._lines(self._shape.events(deltas))

    def _lines(self, events: Iterable[Json]) -> bytes:
        if self._shape.names_events:
            return b"".join(
                b"event: %b\ndata: %b\n\n" % (e["type"].encode(), _one_line_json(e)) for e in events
            )
        return b"".join(b"data: %b\n\n" % _one_line_json(event) for event in events)

    async def _send(self, send: Send, body: bytes, *, last: bool = False) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async with asyncio.timeout(STALLED_READER_SECONDS):
            await send({"type": "http.response.body", "body": body, "more_body": not last})


def _scores(deltas: Iterable[Delta]) -> int:
    return sum(1 + len(score.top) for delta in deltas for score in delta.scores)


def _one_line_json(event: Json) -> bytes:
    """Some clients split a stream at Unicode's line separators too, which JSON leaves bare."""
    encoded = msgspec.json.encode(event)
    if not encoded.isascii():
        for separator in "\x85\u2028\u2029":
            encoded = encoded.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return encoded
