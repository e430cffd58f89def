"""Large bodies, silent streams and the log of refusals, on a running stack."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import httpx
import openai
import pytest

from benchmarks.floods import Flood, measure, text
from benchmarks.stack import wait_for
from tests.services.server import SMALL, Server, engine_of, frozen, is_ready
from tests.services.streams import HELLO, STREAMS, TOKENS
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.write import write_checkpoint

pytestmark = pytest.mark.long
PLACES, CONTEXT, POSITIONS, SECRET = 40, 131_072, 1_048_576, "Rumpelstiltskin"
SMALL_REQUEST = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("seeded"), CheckpointSettings())
    flags = ("--encoder=0", f"--max-context={CONTEXT}", f"--max-requests={PLACES}", "--link-timeout=120")
    (workers := folder / "workers").touch()  # an encoder could join, so media waits for one
    with Server(folder, *SMALL, *flags, TRANSOM_WORKERS_FILE=str(workers)) as running:
        yield running
        wait_for(lambda: not running.metric("body_bytes"))
        assert "Traceback" not in running.log()


def begin(server, head, body=b""):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\n%b\r\n\r\n%b" % (head, body))
    return connection


def begin_whole(server, body):
    return begin(server, b"content-length: %d" % len(body), body)


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("path", "build"),
    [
        ("/v1/completions", lambda long: {"prompt": long}),
        ("/v1/chat/completions", said),
        ("/v1/chat/completions", lambda long: said(f"<|im_end|>{long}")),
        ("/v1/messages", said),
        ("/v1/responses", lambda long: {"input": long}),
    ],
)
def test_tokenising_stops_soon_after_the_context(server, path, build):
    response = server.http.post(path, json=build(text(1 << 20)))
    assert response.status_code == 400 and f" {CONTEXT + 65_536} tokens" in response.text


@pytest.mark.parametrize(
    ("path", "build", "field"),
    [
        ("/v1/messages/count_tokens", said, "input_tokens"),
        ("/tokenize", lambda long: {"prompt": long}, "count"),
    ],
)
def test_counting_goes_on_to_the_models_own_context(server, path, build, field):
    assert server.http.post(path, json=build(text(2 * CONTEXT))).json()[field] >= 2 * CONTEXT
    response = server.http.post(path, json=build(text(2 * POSITIONS)))
    assert response.status_code == 400 and f" {POSITIONS + 65_536} tokens" in response.text


@pytest.mark.parametrize(
    ("path", "build", "cause"),
    [
        ("/v1/completions", lambda: {"prompt": [7] * 1_750_000}, "a list has over 1048576 entries"),
        ("/detokenize", lambda: {"tokens": [7] * 1_750_000}, "a list has over 1048576 entries"),
        ("/v1/completions", lambda: {"prompt": [[7] * 20_000] * 128}, "2097152 JSON values"),
        ("/tokenize", lambda: {"prompt": "Hi", "unknown": [[]] * 600_000}, "524288 JSON lists"),
        ("/tokenize", lambda: dict.fromkeys(map(str, range(600_000))), "524288 JSON keys"),
        ("/tokenize", lambda: {"messages": [dict.fromkeys(map(str, range(1025)))]}, "1024 fields"),
        ("/v1/messages", lambda: said("x" * (17 << 20)), "beside its media"),
    ],
)
def test_what_no_prompt_could_need_is_refused_early(server, path, build, cause):
    response = server.http.post(path, json=build())
    assert response.status_code in (400, 413) and cause in response.json()["error"]["message"]


def test_many_large_bodies_are_served_in_turn_with_a_length_or_in_chunks(server):
    def round_trip(number):
        prompt = f"{number} {text(CONTEXT - 9)}"
        body = json.dumps({"prompt": prompt, "unknown": " " * (3 << 20)}).encode()
        tokens = server.http.post("/tokenize", content=iter([body]) if number % 2 else body).json()["tokens"]
        return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"] == prompt

    with ThreadPoolExecutor(6) as threads:
        assert all(threads.map(round_trip, range(6)))


def test_a_flood_of_text_takes_little_memory(server):
    effect = measure(server, Flood(8, lambda: {"prompt": text(1 << 20)}))
    assert effect.statuses == {"400": 8} and effect.router_bytes < 300 << 20


def test_a_body_full_of_cut_emoji_takes_little_memory(server):
    effect = measure(server, Flood(1, lambda: {"prompt": "\ud83d" * (3 << 20)}))
    assert effect.statuses == {"400": 1} and effect.router_bytes < 300 << 20


def test_idle_senders_lock_nobody_out_and_hold_only_what_they_sent(server):
    heads = {b"content-length: 60000000": b"", b"transfer-encoding: chunked": b"ffffff\r\n"}
    with ExitStack() as senders:
        for head, lead in [*heads.items()] * PLACES:
            senders.enter_context(begin(server, head, lead + b" " * 100_000))
        assert server.http.post("/v1/completions", json=SMALL_REQUEST).is_success
        assert server.http.post("/v1/completions", json=SMALL_REQUEST | {"user": "x" * (9 << 20)}).is_success
        wait_for(lambda: server.metric("body_bytes") == 2 * PLACES * 100_000)
    wait_for(lambda: server.metric("body_bytes") == 0)


def test_a_small_request_passes_large_ones_and_work_without_a_client_is_dropped(server):
    slow = json.dumps({"prompt": [text(CONTEXT - 99)] * 100 + [""]}).encode()  # only its last prompt is bad
    before = {name: server.metric("requests_total", outcome=name) for name in ("cancelled", "refused")}
    with ExitStack() as stack:
        senders = [stack.enter_context(begin_whole(server, slow)) for _ in range(8)]
        wait_for(lambda: server.metric("requests_in_progress") == 8)
        assert server.http.post("/v1/completions", json=SMALL_REQUEST).is_success
        assert not select.select(senders[1:], [], [], 0)[0]
    wait_for(lambda: not server.metric("requests_in_progress"))
    assert server.metric("requests_total", outcome="cancelled") - before["cancelled"] >= 7
    assert server.metric("requests_total", outcome="refused") - before["refused"] <= 1


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("GET", f"/{SECRET}", None, 404, "unknown_route"),
        ("GET", f"/v1/models/{SECRET}", None, 404, "model_not_found"),
        ("GET", "/tokenize", None, 405, "wrong_method"),
        ("POST", "/tokenize", {"prompt": "Hi", "model": SECRET}, 404, "model_not_found"),
        ("POST", "/detokenize", {"tokens": [SECRET]}, 400, "invalid_value"),
        ("POST", "/v1/messages/count_tokens", said([{"type": SECRET}]), 400, "invalid_value"),
        ("POST", "/v1/completions", {"prompt": "Hi", "logit_bias": {SECRET: 1}}, 400, "invalid_value"),
        ("POST", "/v1/completions", {"prompt": [[SECRET]] * 600_000}, 413, "request_too_large"),
        (
            "POST",
            "/v1/responses",
            {"input": "Hi", "tool_choice": {"function": {"name": SECRET}}},
            400,
            "invalid_request",
        ),
        (
            "POST",
            "/v1/chat/completions",
            said([{"type": "image_url", "image_url": f"http://127.0.0.1:9/{SECRET}"}]),
            503,
            "no_worker",
        ),
    ],
    ids=lambda value: str(value)[:25],
)
def test_a_refusal_is_logged_once_with_its_cause_and_no_text(server, method, path, body, status, cause):
    response = server.http.request(method, path, json=body)
    assert response.status_code == status

    def lines():
        return [line for line in server.log().splitlines() if response.headers["x-request-id"] in line]

    wait_for(lines, 10)
    server.http.get("/health")
    [line] = lines()
    assert f"status={status}" in line and f'cause="{cause}"' in line and SECRET not in server.log()
    assert f'route="{path}"' in line or SECRET in path


def test_wrong_keys_and_full_routers_are_logged(server, capfd):
    flags = [f"--{worker['role']}-url={worker['url']}" for worker in server.workers()]
    with server.service("router", *flags, "--api-key=k", "--max-requests=1", "--log-format=json") as (
        _,
        http,
    ):
        wait_for(lambda: is_ready(http))
        wrong, right = ({"x-api-key": key} for key in (SECRET, "k"))
        refused = [http.get("/v1/models", headers=wrong), http.post("/v1/messages", headers=wrong)]
        endless = SMALL_REQUEST | {"max_tokens": 99_999, "ignore_eos": True, "stream": True}
        with http.stream("POST", "/v1/completions", json=endless, headers=right):
            refused += [http.post(path, json={}, headers=right) for path in ("/tokenize", "/v1/responses")]
    log = capfd.readouterr().err
    events = [json.loads(line) for line in log.splitlines() if '"cause"' in line]
    assert [(event["request_id"], event["cause"]) for event in events] == [
        (response.headers["x-request-id"], cause)
        for response, cause in zip(refused, ["invalid_api_key"] * 2 + ["overloaded"] * 2, strict=True)
    ]
    assert "limit of 1 requests" in events[-1]["reason"] and SECRET not in log


def test_silent_streams_are_kept_alive_and_end_whole_or_with_their_apis_error(server):
    """A second router is stopped after its streams' headers have gone."""
    clients = server.client, server.anthropic, server.model
    expected = [stream(*clients) for stream in STREAMS]
    assert all(tokens == TOKENS for _, tokens in expected)

    def first_line(path, body):
        with server.http.stream("POST", path, json=body | {"stream": True}, timeout=40) as response:
            return response.status_code, next(response.iter_lines())

    flags = [f"--{worker['role']}-url={worker['url']}" for worker in server.workers()]
    with (
        server.service("router", *flags, "--link-timeout=120", "--drain-timeout=0") as (process, second),
        ThreadPoolExecutor(12) as threads,
    ):
        wait_for(lambda: is_ready(second))
        doomed = (
            server.client.with_options(base_url=f"{second.base_url}/v1"),
            server.anthropic.with_options(base_url=str(second.base_url)),
            server.model,
        )
        for stream in STREAMS:
            stream(*doomed)  # a client's first call is slow
        with frozen(engine_of(server.workers("prefill")[0])):
            failing = [threads.submit(stream, *doomed) for stream in STREAMS]
            waiting = [threads.submit(stream, *clients) for stream in STREAMS]
            for url in (server.url, str(second.base_url)):  # so their keep-alives are due before those below
                wait_for(lambda url=url: server.metric("requests_in_progress", url) == len(STREAMS))
            paths = {"chat/completions": said("Hi"), "messages": said("Hi"), "responses": {"input": HELLO}}
            lines = [threads.submit(first_line, f"/v1/{path}", body) for path, body in paths.items()]
            assert [line.result() for line in lines] == [
                (200, ": keep-alive"),
                (200, "event: ping"),
                (200, "event: response.created"),
            ]
            process.terminate()
            errors = [each.exception() for each in failing]
        assert [each.result() for each in waiting] == expected
    assert [type(error) for error in errors[:3]] == [openai.APIError] * 3  # and not that of a status
    assert isinstance(errors[3], anthropic.APIStatusError) and errors[3].status_code == 200
    assert all("shutting down" in str(error) for error in errors)
