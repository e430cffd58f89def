"""The public API and the commands, on a running stack."""

import ipaddress
import json
import os
import shlex
import socket
import subprocess
import sys

import httpx
import openai
import pytest

from benchmarks.stack import free_port, wait_for
from tests.seeded.oracle import random_tokens
from tests.services.server import cached, ids

pytestmark = pytest.mark.xdist_group("mimo_server")
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def server(mimo_server):
    return mimo_server


def chat(server, **options):
    defaults = {"messages": HELLO, "max_tokens": 48, "temperature": 0}
    extra_body = {"return_token_ids": True, "ignore_eos": True}
    return server.client.chat.completions.create(
        model=server.model, extra_body=extra_body, **defaults | options
    )


def test_the_transport_that_ucx_chose_is_named(server):
    assert server.complete(random_tokens(100, 7001), 1).kv_report["transferred_bytes"]
    [decoder] = server.workers("decode")
    assert decoder["transports"] == [{"memory": "host", "name": "cma"}]  # though TCP is on offer too
    assert server.metric("kv_transport", decoder["url"], transport="cma") == 1
    assert "NIXL reads peers' host memory by cma" in server.log()


def test_a_stream_adds_up_to_the_whole_answer(server):
    whole = chat(server)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert [token for chunk in chunks for token in ids(chunk)] == ids(whole)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert chunks[0].choices[0].delta.role == whole.choices[0].message.role == "assistant"
    assert (last.choices, last.usage.completion_tokens, last.usage.total_tokens) == (
        [],
        48,
        whole.usage.total_tokens,
    )
    assert last.kv_report["decode_worker"] == server.workers("decode")[0]["id"]


def test_a_stop_string_trims_text_ids_and_usage(server):
    text = chat(server).choices[0].message.content
    stop = next(text[i : i + 2] for i in range(5, len(text)) if text[i : i + 2].isascii())
    stopped = chat(server, stop=["never said", stop], max_tokens=3000)
    assert stopped.choices[0].message.content == text[: text.index(stop)]
    assert stopped.choices[0].finish_reason == "stop"
    assert server.http.post("/detokenize", json={"tokens": ids(stopped)}).json()["prompt"].endswith(stop)
    assert stopped.usage.completion_tokens == len(ids(stopped))


def test_a_stop_token_ends_the_answer_after_min_tokens(server):
    prompt = random_tokens(20, seed=1)
    free = ids(server.complete(prompt))
    stopped = server.complete(prompt, extra={"stop_token_ids": [free[9]]})
    assert ids(stopped) == free[: free.index(free[9]) + 1] and stopped.choices[0].finish_reason == "stop"
    assert len(ids(server.complete(prompt, extra={"stop_token_ids": [free[9]], "min_tokens": 20}))) > 20


def test_a_seed_repeats_and_choices_differ(server):
    def sample(**options):
        return [choice.token_ids for choice in chat(server, temperature=1, **options).choices]

    first, second = sample(seed=7, n=2)
    assert first != second and sample(seed=7) == [first] and sample() != sample()


def test_logit_bias_forces_and_forbids_tokens(server):
    first = ids(chat(server))[0]
    assert ids(chat(server, logit_bias={"65": 100})) == [65] * 48
    assert first not in ids(chat(server, logit_bias={str(first): -100}))


def test_half_an_emoji_from_a_javascript_client_is_served(server):
    def tokens(text):
        return server.http.post("/tokenize", content=json.dumps({"prompt": text})).json()["tokens"]

    assert tokens("🙂\ud83d \\ud83d \ude42") == tokens("🙂\ufffd \\ud83d \ufffd")


def test_several_prompts_in_one_request(server):
    both = server.complete(["one", "another"], max_tokens=5)
    assert [choice.token_ids for choice in both.choices] == [
        ids(server.complete(p, 5)) for p in ("one", "another")
    ]
    assert (both.usage.prompt_tokens, both.usage.completion_tokens) == (10, 10)


def test_only_skipped_prefill_counts_as_cached_and_metrics_count_it_once(server):
    prompt, before = random_tokens(100, seed=2), server.metric("cached_tokens_total")
    cold, warm = server.complete(prompt, 4), server.complete(prompt, 4)
    salted = server.complete(prompt, 4, extra={"cache_salt": "tenant"})
    assert [cached(response) for response in (cold, warm, salted)] == [0, 96, 0]
    assert server.metric("cached_tokens_total") - before == 96
    assert cold.kv_report["prefill_worker"] == server.workers("prefill")[0]["id"]
    assert (warm.kv_report["prefill_worker"], warm.kv_report["transferred_bytes"]) == (None, 0)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_request(server, stream):
    server.wait_until_idle()
    generated, cancelled = (
        server.metric("generated_tokens_total"),
        server.metric("requests_total", outcome="cancelled"),
    )
    body = json.dumps({"prompt": "hi", "max_tokens": 4000, "ignore_eos": True, "stream": stream}).encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        wait_for(lambda: server.metric("generated_tokens_total") > generated)
    steps = server.metric("steps_total", server.workers("decode")[0]["url"])
    server.wait_until_idle()
    assert server.metric("steps_total", server.workers("decode")[0]["url"]) - steps < 2000
    assert server.metric("requests_total", outcome="cancelled") == cancelled + 1


def test_a_client_that_leaves_while_uploading_counts_as_cancelled(server):
    cancelled = server.metric("requests_total", outcome="cancelled")
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 99\r\n\r\n{")
    wait_for(lambda: server.metric("requests_total", outcome="cancelled") == cancelled + 1)
    assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b'{"prompt": "hi",}', 400, "not valid JSON"),
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b"[" * 100_000, 400, "deeper than 200"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "hi", "temperature": NaN}', 400, "temperature"),
        (b" " * (65 << 20), 413, "64 MiB"),
        ({"model": "gpt-4"}, 404, "'gpt-4' is not served"),
        ({"prompt": "x" * 4096}, 400, "4096 tokens. However, the prompt has 4096"),
        ({"prompt": "x" * 2_000_000}, 400, "maximum context"),
        ({"max_tokens": 4095}, 400, "max_tokens asks for 4095"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": None}, 400, "prompt: Field required"),
        ({"prompt": [1, 258]}, 400, "from 0 to 257"),
        ({"prompt": [1, -1]}, 400, "from 0 to 257"),
        ({"prompt": [1, "a"]}, 400, "list of token ids"),
        ({"stop_token_ids": [10**30]}, 400, "stop_token_ids"),
        ({"temperature": -1}, 400, "temperature"),
        ({"top_p": 1.5}, 400, "top_p"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"min_tokens": 9, "max_tokens": 8}, 400, "min_tokens"),
        ({"seed": 2**70}, 400, "seed"),
        ({"bad_words": ["a"]}, 400, "bad_words is not supported"),
        ({"max_completion_tokens": 4095}, 400, "asks for 4095"),
        ({"messages": [{}] * 40_000}, 400, "messages: at most"),
        ({"suffix": "}"}, 400, "suffix is not supported"),
        ({"logit_bias": {"258": 1}}, 400, "logit_bias"),
        ({"logprobs": 21}, 400, "logprobs"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_input_gets_a_4xx_that_names_the_cause(server, body, status, cause):
    content = body if isinstance(body, bytes) else json.dumps({"prompt": "hi", "stream": True} | body)
    response = server.http.post("/v1/completions", content=content)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_the_official_client_reads_errors(server):
    with pytest.raises(openai.BadRequestError, match="the type 'picture' is not known") as refusal:
        chat(server, messages=[{"role": "user", "content": [{"type": "picture"}]}])
    assert refusal.value.param == "messages.0.content.0"
    with pytest.raises(openai.BadRequestError, match="user message needs content"):
        chat(server, messages=[{"role": "user", "text": "hello"}])
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings: text embeddings are not served"):
        server.client.embeddings.create(model=server.model, input="hi")


def test_nulls_harmless_extras_and_extreme_values_are_served(server):
    quiet = {
        "stop": None,
        "seed": 2**64 - 1,
        "user": "u",
        "logprobs": False,
        "tools": [],
        "top_p": 0,
        "top_k": -1,
    }
    body = {"messages": HELLO, "max_completion_tokens": 3, "ignore_eos": True, "temperature": 1e-30} | quiet
    assert server.http.post("/v1/chat/completions", json=body).json()["usage"]["completion_tokens"] == 3


def test_models_tokens_probes_and_status(server):
    assert [model.id for model in server.client.models.list()] == [
        server.client.models.retrieve(server.model).id
    ]
    assert (
        server.http.post("/tokenize", json={"messages": HELLO}).json()["count"]
        == chat(server).usage.prompt_tokens
    )
    for url in [server.url, *(worker["url"] for worker in server.workers())]:
        for path in ("/health", "/ready", "/metrics"):
            assert server.http.get(url + path).status_code == 200
    for worker in server.workers():
        for pool in worker["pools"].values():
            assert pool["total"] == pool["free"] + pool["cached"] + pool["pinned"] + pool["quarantined"] > 0


def test_workers_want_the_secret_and_everything_listens_on_loopback(server):
    for worker in server.workers():
        for method in ("GET", "POST"):
            assert server.http.request(method, f"{worker['url']}/internal/v2/links/a").status_code == 401
    sockets = [s for process in server.processes() for s in process.net_connections() if s.status == "LISTEN"]
    assert len(sockets) >= 5  # three HTTP ports and two NIXL agents
    assert all(ipaddress.ip_address(s.laddr.ip).is_loopback for s in sockets)


def test_several_choices_count_their_prompt_once(server):
    before = server.metric("prompt_tokens_total")
    response = server.complete(random_tokens(100, seed=3), 2, n=3)
    assert server.metric("prompt_tokens_total") - before == response.usage.prompt_tokens == 100


def test_the_printed_curl_line_works(server):
    [line] = [line for line in server.log().splitlines() if line.startswith("curl ")]
    words = shlex.split(line)
    assert server.http.post(words[1], content=words[-1]).json()["object"] == "chat.completion"
    assert server.log().count("KV memory: ") == 2


def test_the_chat_command_keeps_the_conversation(server):
    command = [sys.executable, "-m", "transom_cli", "chat", "--url", server.url, "--max-tokens=8"]
    env = {**os.environ, "http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}  # to be passed by
    result = subprocess.run(
        command, input="Good morning\nAnd again\n", capture_output=True, text=True, timeout=60, env=env
    )
    first, second = (int(line.split()[0]) for line in result.stderr.splitlines())
    assert result.returncode == 0 and second > 2 * first - 10
