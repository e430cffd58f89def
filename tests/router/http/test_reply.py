import asyncio
import json
from types import SimpleNamespace

import pytest
from fastapi import Response

from transom.families import read_spec
from transom.wire.messages import Sampling
from transom_router.apis.anthropic.answer import MessagesShape
from transom_router.apis.common.shape import Answer
from transom_router.apis.intake import Intake, Order
from transom_router.apis.openai.answer import CompletionShape
from transom_router.apis.responses.answer import ResponsesShape
from transom_router.apis.responses.body import ResponsesBody
from transom_router.formats.pieces import Piece
from transom_router.generation.choice import Choice, Delta
from transom_router.generation.text import StopScanner
from transom_router.http.reply import Refusal, Reply, outcome_of
from transom_router.request.base import parse_body
from transom_router.request.chat import CompletionBody
from transom_router.request.spool import Spool, Spools


async def is_stream():
    return True


def test_a_crash_in_the_router_is_answered_and_counts_as_a_failure():
    async def batches():
        yield {}["missing"]

    async def start():
        return shape, batches()

    async def send(message):
        sent.append(message)

    sent, endings = [], []
    shape = CompletionShape(
        Answer("id", "model", [], ()), parse_body(CompletionBody, b'{"prompt": "hi"}'), None
    )
    asyncio.run(Reply(start, is_stream, shape, endings.append)({"type": "http"}, asyncio.Event().wait, send))
    assert sent[0]["status"] == 500
    assert json.loads(sent[1]["body"])["error"]["type"] == "server_error"
    assert [outcome_of(ending) for ending in endings] == ["failed"]


@pytest.mark.parametrize(
    ("make", "keep_alive"),
    [
        (lambda answer: CompletionShape(answer, CompletionBody(prompt="hi"), None), b": keep-alive"),
        (MessagesShape, b"event: ping"),
        (lambda answer: ResponsesShape(answer, ResponsesBody(input="hi")), b'"delta":""'),
    ],
)
def test_a_stream_is_kept_alive_before_it_starts_and_while_text_is_held_back(make, keep_alive, monkeypatch):
    async def start():
        while len(sent) < 3:
            await asyncio.sleep(0.001)
        return make(Answer("id", "model", [choice], ())), batches()

    async def batches():
        yield [Delta(0, [Piece("text", "Hello")], [1], (), None)]
        while b"".join(sent).partition(b"Hello")[2].count(keep_alive) < 2:
            yield [Delta(0, [], [1], (), None)]
            await asyncio.sleep(0.001)

    async def send(message):
        sent.append(message.get("body") or b"status %d" % message["status"])

    monkeypatch.setattr("transom_router.http.reply.KEEP_ALIVE_SECONDS", 0.02)
    sent, endings, choice = [], [], Choice([0], Sampling(9), index=0, detokenizer=None, stops=StopScanner([]))
    reply = Reply(start, is_stream, make(Answer("id", "model", [], ())), endings.append)
    asyncio.run(asyncio.wait_for(reply({"type": "http"}, asyncio.Event().wait, send), 30))
    assert sent[0] == b"status 200" and b"".join(sent).count(b"status 200") == 1 and endings == [None]


def test_a_body_that_waits_for_its_lane_is_known_to_be_a_stream(agent_folder):
    def is_stream(raw):
        (body := Spool(Spools())).append(raw)
        return asyncio.run(intake.is_stream(Order("id", CompletionBody, body, "", 9, None)))

    intake = Intake("model", (), agent_folder, read_spec(agent_folder))
    assert is_stream(b'\xef\xbb\xbf{"prompt": "hi", "stream": true}')
    assert is_stream(rb'{"prompt": "\ud83d cut", "stream": true}')
    assert not any(map(is_stream, [b'{"metadata": {"stream": true}}', b"[" * 60_000, b"\xff"]))


def test_a_body_that_is_read_and_closed_before_its_skim_is_still_a_stream(agent_folder):
    def read_too_late():
        order.is_stream = True
        body.close()
        return body.read()

    (body := Spool(Spools())).append(bytes(70_000))
    order = Order("id", CompletionBody, SimpleNamespace(read=read_too_late), "", 9, None)
    assert asyncio.run(Intake("model", (), agent_folder, read_spec(agent_folder)).is_stream(order))


def test_a_refusal_reads_the_rest_of_the_body_before_it_ends():
    async def receive():
        events.append("read")
        return {"type": "http.request", "body": b"x", "more_body": events.count("read") < 2}

    async def send(message):
        events.append(message.get("status") or message.get("body"))

    events, refusal = [], Refusal(Response(b"no", 500), Spools().discard_rest)
    asyncio.run(refusal({"type": "http", "headers": []}, receive, send))
    assert events == [500, b"no", "read", "read", None]
