"""Generated requests, input past each limit, and a reader that stalls."""

import json
import socket
import subprocess
import sys
from functools import reduce
from pathlib import Path

import httpx
import pytest

from benchmarks.limits import PAST_LIMITS
from benchmarks.stack import wait_for

pytestmark = pytest.mark.xdist_group("agent_server")


@pytest.fixture(scope="module")
def server(agent_server):
    return agent_server


@pytest.mark.parametrize("name", PAST_LIMITS)
def test_input_past_a_limit_is_refused_by_name(server, name):
    build, cause = PAST_LIMITS[name]
    response = server.http.post("/v1/chat/completions", json=build())
    assert response.status_code in (400, 413) and cause in response.json()["error"]["message"]


def test_a_large_agents_request_is_within_the_limits(server):
    leaf = {
        "type": "object",
        "properties": {f"p{i}": {"type": "string", "description": "x" * 200} for i in range(8)},
    }
    deep = reduce(lambda inner, _: {"type": "object", "properties": {"a": inner}}, range(15), leaf)
    tools = [{"function": {"name": f"t{i}", "parameters": {"properties": {"a": deep}}}} for i in range(60)]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "tool_choice": "required"}
    assert server.http.post("/v1/chat/completions", json=body | {"max_tokens": 30}).status_code == 200


def test_a_broken_schema_is_refused_only_for_a_strict_tool(server):
    def status(strict):
        function = {"name": "f", "strict": strict, "parameters": {"properties": {"a": {"type": "any"}}}}
        body = {
            "messages": [{"role": "user", "content": "Hi"}],
            "tools": [{"function": function}],
            "max_tokens": 9,
        }
        return server.http.post("/v1/chat/completions", json=body | {"tool_choice": "required"}).status_code

    assert (status(False), status(True)) == (200, 400)


@pytest.mark.long
def test_schemathesis_finds_no_server_error_and_no_hang(server, tmp_path):
    """Requests name no model, as nearly all would otherwise end at a 404."""
    document = server.http.get("/openapi.json").json()
    for schema in document["components"]["schemas"].values():
        schema.get("properties", {}).pop("model", None)
    (path := tmp_path / "openapi.json").write_text(json.dumps(document))
    served = server.metric("requests_total", outcome="ok")
    command = [Path(sys.executable).with_name("schemathesis"), "run", path, f"--url={server.url}", "--seed=1"]
    command += ["--checks=not_a_server_error", "--max-examples=15", "--request-timeout=60"]
    command += ["--suppress-health-check=all", "--phases=fuzzing"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1200)
    print(result.stdout[-4000:])
    assert result.returncode == 0 and server.metric("requests_total", outcome="ok") > served


@pytest.mark.long
def test_a_stalled_reader_gives_up_its_worker_and_loses_nothing(server):
    body = {"prompt": "hi", "max_tokens": 1500, "n": 12, "logprobs": 20, "seed": 1, "ignore_eos": True}
    before, body = server.metric("generated_tokens_total"), body | {"return_token_ids": True}
    small_buffer = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)])
    with (
        httpx.Client(transport=small_buffer, timeout=120) as client,
        client.stream("POST", f"{server.url}/v1/completions", json=body | {"stream": True}) as response,
    ):
        wait_for(lambda: not server.workers("decode")[0]["running"])
        assert server.metric("generated_tokens_total") - before < 12 * 1500
        assert server.complete("another", 4).usage.completion_tokens == 4
        chunks = [
            json.loads(line[6:])["choices"][0] for line in response.iter_lines() if line.startswith("data: {")
        ]
    assert server.metric("migrations_total", cause="paused") > 0
    outputs = [[t for chunk in chunks if chunk["index"] == i for t in chunk["token_ids"]] for i in range(12)]
    assert {len(output) for output in outputs} == {1500}
    assert (
        outputs[0]
        == server.http.post("/v1/completions", json=body | {"n": 1}).json()["choices"][0]["token_ids"]
    )
