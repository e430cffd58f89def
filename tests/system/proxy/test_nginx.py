"""Streams behind a real nginx, which by default cuts a response that is silent for 60 s."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.stack import free_port, wait_for
from tests.services.server import SMALL, Server, engine_of, frozen, is_ready
from tests.services.streams import STREAMS, TOKENS

WAIT_SECONDS = 90
CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    {folders}
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass {upstream}; }}
    }}
}}
"""


@pytest.fixture
def server(mimo_folder):
    # A frozen prefiller stands for a long prefill, as long as nobody takes it for lost.
    with Server(mimo_folder, *SMALL, "--kv-memory=32MiB", "--link-timeout=300") as running:
        yield running


@pytest.fixture
def proxy(server, tmp_path):
    nginx = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    assert nginx, "these tests need nginx"
    kinds, port = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"), free_port()
    folders = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (tmp_path / "nginx.conf").write_text(CONFIG.format(folders=folders, port=port, upstream=server.url))
    process = subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http:
            wait_for(lambda: is_ready(http))
            yield http
    finally:
        process.terminate()
        process.wait(30)


def test_a_stream_that_waits_90_s_for_its_first_token_arrives_whole(server, proxy):
    clients = (
        server.client.with_options(base_url=f"{proxy.base_url}/v1"),
        server.anthropic.with_options(base_url=str(proxy.base_url)),
        server.model,
    )
    expected = [stream(*clients) for stream in STREAMS]
    assert all(text and tokens == TOKENS for text, tokens in expected)
    with ThreadPoolExecutor(1 + len(STREAMS)) as threads:
        with frozen(engine_of(server.workers("prefill")[0])):
            waiting = [threads.submit(stream, *clients) for stream in STREAMS]
            unstreamed = threads.submit(proxy.post, "/v1/completions", json={"prompt": "Hello"})
            wait_for(lambda: server.metric("requests_in_progress") == 1 + len(STREAMS))
            time.sleep(WAIT_SECONDS)
            assert [each.exception() for each in waiting if each.done()] == []
        assert [each.result() for each in waiting] == expected
    assert unstreamed.result().status_code == 504  # so the proxy does cut what is silent
