"""`transom bench` against a server that is not Transom."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from transom_cli.bench.run import run_bench
from transom_cli.bench.settings import ConversationSettings, LoadSettings, OutputSettings, Target
from transom_cli.bench.summary import Outcome, summarise
from transom_cli.bench.workload import Workload


def chunk(finish=None, **delta):
    event = {"choices": [{"delta": delta, "finish_reason": finish}]}
    return f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n"


ANSWER = ": keep-alive\n\n" + chunk(role="assistant") + chunk(content="a\u2028") + chunk(content="b")
REPLIES = [
    (200, ANSWER + chunk("length") + "data: [DONE]\n\n"),
    (429, '{"error": {"message": "busy"}}'),
    (200, ANSWER),
    (200, ANSWER + 'data: {"error": {"message": "broke"}}\n\n'),
]


@pytest.fixture
def peer():
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, '{"data": [{"id": "theirs"}]}')

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.reply(*REPLIES[len(bodies) - 1])

        def reply(self, status, text):
            self.send_response(status)
            self.send_header("retry-after", "0")
            self.end_headers()
            self.wfile.write(text.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def test_answers_go_back_into_the_history_and_each_failure_is_named(peer, tmp_path):
    (url, bodies), path = peer, tmp_path / "figures.json"
    made_up = ConversationSettings(conversations=1, turns=4, system_tokens=5, message_tokens=3)
    assert (
        run_bench([], Target(url=url, allow_eos=True), LoadSettings(), made_up, OutputSettings(json=path))
        == 1
    )
    messages = bodies[1]["messages"]
    assert [(m["role"], len(m["content"].split())) for m in messages[:2]] == [("system", 5), ("user", 3)]
    assert messages[:3] == [*bodies[0]["messages"], {"role": "assistant", "content": "a\u2028b"}]
    assert bodies[0]["model"] == "theirs" and "ignore_eos" not in bodies[0]
    summary = json.loads(path.read_text())
    assert list(summary["errors"]) == ["429: busy", "the stream ended before its answer did", "broke"]
    assert summary["hit_rate"] is None
    assert summary["output_tokens_per_second"] * summary["seconds"] == pytest.approx(2)


def test_goodput_counts_only_requests_within_both_limits():
    def outcome(*arrivals):
        return Outcome(0, 100, len(arrivals), 25, arrivals=arrivals)

    outcomes = [outcome(1, 1.05, 1.1), outcome(6, 6.01), outcome(1, 2), Outcome(0, 900, error="lost")]
    summary = summarise(outcomes, Workload([], LoadSettings(), 0), ended_at=10)
    assert (summary["goodput_per_second"], summary["requests_per_second"], summary["hit_rate"]) == (
        0.1,
        0.3,
        0.25,
    )
    assert (summary["ttft_seconds"]["p50"], summary["itl_seconds"]["max"]) == (1, 1)
