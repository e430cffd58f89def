import asyncio
import json

from transom_router.answers.openai import CompletionShape
from transom_router.answers.shape import Answer
from transom_router.bodies.base import parse_body
from transom_router.bodies.openai import CompletionBody
from transom_router.reply import Reply, outcome_of


def test_a_crash_in_the_router_is_answered_and_counts_as_a_failure():
    async def batches():
        yield {}["missing"]

    async def send(message):
        sent.append(message)

    sent, endings = [], []
    shape = CompletionShape(
        Answer("id", "model", [], ()), parse_body(CompletionBody, b'{"prompt": "hi"}'), None
    )
    asyncio.run(Reply(batches(), shape, True, endings.append)({"type": "http"}, asyncio.Event().wait, send))
    assert sent[0]["status"] == 500
    assert json.loads(sent[1]["body"])["error"]["type"] == "server_error"
    assert [outcome_of(ending) for ending in endings] == ["failed"]
