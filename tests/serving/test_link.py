"""When a link gives its worker up."""

import asyncio
import time
from contextlib import suppress

import pytest

from transom.serving.link import Link
from transom.settings.service import ServiceSettings
from transom.wire.codec import encode, frame
from transom.wire.messages import Watch
from transom.wire.status import Load

TIMEOUT = 2


async def run_link(beats, on_message):
    """The worker streams that many heartbeats and then closes. It never answers a POST."""

    async def serve(reader, writer):
        with suppress(ConnectionError):
            if (await reader.readuntil(b"\r\n\r\n")).startswith(b"POST") or not beats:
                await reader.read()
            else:
                writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")
                for _ in range(beats):
                    writer.write(frame(encode([Load()])))
                    await writer.drain()
                    await asyncio.sleep(0.1)
        writer.close()

    return await link_to(serve, on_message)


async def link_to(serve, on_message=print):
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server, asyncio.timeout(30):
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        link = Link(url, ServiceSettings(link_timeout=TIMEOUT), lambda _: on_message(link))
        return await link.run()


def test_a_pause_of_its_own_process_is_not_the_workers_silence():
    pauses = [TIMEOUT + 0.5]

    def pause_soon(_):
        if pauses:  # later, when the next read is already waiting
            asyncio.get_running_loop().call_later(0.02, time.sleep, pauses.pop())

    assert asyncio.run(run_link(5, pause_soon)) == "it closed the stream"
    assert not pauses


@pytest.mark.parametrize("beats", [0, 200], ids=["no stream", "no answer to commands"])
def test_a_silent_worker_is_given_up(beats):
    reason = asyncio.run(run_link(beats, lambda link: link.send(encode([Watch()]))))
    assert reason == f"it was silent for {TIMEOUT} s"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b'{"detail":"the engine has\\nstopped"}', "the engine has stopped"),
        (b"<html>a proxy's page</html>", "Service Unavailable"),
        (b'{"detail":[1]}', "Service Unavailable"),
        (b"", "Service Unavailable"),
    ],
)
def test_a_refusal_is_told_in_words(body, said):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 503 -\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))
        writer.close()

    assert asyncio.run(link_to(serve)) == f"it answered 503: {said}"
