"""The HTTP server of every service: its socket, its probes and its metrics."""

import asyncio
import hmac
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from transom.errors import SetupError

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they close it first
_SHUTDOWN_SECONDS = 3
STALLED_READER_SECONDS = 300
# In a request's scope, the server's own `send`. Middleware only reads headers, and would cost every token.
DIRECT_SEND = "transom.send"
_BODY_READ = "transom.body_read"

# A probe gives the reason for its failure, or None.
Probe = Callable[[], str | None]
Value = TypeVar("Value")


class BodyTooLarge(Exception):
    pass


def create_app(title: str, metrics: CollectorRegistry, *, unhealthy: Probe, unready: Probe) -> FastAPI:
    app = FastAPI(title=title, docs_url=None, redoc_url=None, openapi_url=None)

    def answer(problem: str | None) -> Response:
        return JSONResponse({"status": problem or "ok"}, 503 if problem else 200)

    @app.get("/health")
    async def health() -> Response:
        return answer(unhealthy())

    @app.get("/ready")
    async def ready() -> Response:
        return answer(unready())

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    return app


def bearer_token(request: Request) -> str:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else ""


def has_bearer_token(request: Request, token: str) -> bool:
    return hmac.compare_digest(bearer_token(request).encode(), token.strip().encode())


async def body_chunks(request: Request, limit: int) -> AsyncIterator[bytes]:
    """Those that have not been read yet."""
    size, refusal = 0, BodyTooLarge(f"the request body is over the limit of {limit >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > limit:
        raise refusal
    while not request.scope.get(_BODY_READ):
        if (message := await request.receive())["type"] == "http.disconnect":
            raise ClientDisconnect
        request.scope[_BODY_READ] = not message.get("more_body")
        if (size := size + len(message["body"])) > limit:
            raise refusal
        yield message.pop("body")  # no copy stays here while the caller waits


async def read_body(request: Request, limit: int, seconds: float) -> bytes:
    async with asyncio.timeout(seconds):
        return b"".join([chunk async for chunk in body_chunks(request, limit)])


def pause_reading(request: Request) -> None:
    """Until the next chunk is asked for. uvicorn would read a quarter of a MiB ahead on each connection."""
    request.scope[DIRECT_SEND].__self__.flow.pause_reading()


async def client_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def while_connected(request: Request, work: Coroutine[Any, Any, Value]) -> Value:
    """Cancel the work if the client leaves. The request's body must have been read."""
    working, watching = asyncio.create_task(work), asyncio.create_task(client_gone(request.receive))
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        watching.cancel()
    await asyncio.wait([working])
    if working.cancelled():
        raise ClientDisconnect
    return working.result()


def bind(host: str, port: int) -> socket.socket:
    """Until it listens, the socket only keeps the port from being handed out as a free one."""
    bound = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP
    )
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Closing a connection waits for its buffered bytes to go, so the kernel must give up on its reader.
    bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALLED_READER_SECONDS)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise SetupError(
            f"cannot listen on {host}:{port} ({error.strerror}); set --host or --port"
        ) from error
    return bound


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        async def with_direct_send(scope: Scope, receive: Receive, send: Send) -> None:
            scope[DIRECT_SEND] = send
            await app(scope, receive, send)

        config = uvicorn.Config(
            with_direct_send,
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # services take the signals, so that streams can be ended before uvicorn waits for them

    async def serve_until(
        self, bound: socket.socket, stop: Awaitable[object], end_streams: Callable[[], None]
    ) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.serve([bound]))
            await stop
            end_streams()
            self.should_exit = True

    def stop_listening(self) -> None:
        """Open connections are served as before."""
        for listener in self.servers if self.started else ():
            listener.close()


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def serve(
    app: FastAPI, bound: socket.socket, stop: asyncio.Event, end_streams: Callable[[], None]
) -> None:
    await Server(app).serve_until(bound, stop.wait(), end_streams)
