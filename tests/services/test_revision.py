"""Services that start at different times, while their model changes on the hub."""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest
import safetensors.torch

from benchmarks.stack import free_port, wait_for
from tests.seeded.oracle import random_tokens
from tests.services.hub import MODEL, Hub
from tests.services.server import ONE_WORKER, SMALL, TRANSOM, Server, cached, is_ready
from transom.errors import SetupError
from transom.hub import commit_of, fetch_config, fetch_model
from transom.serving.commit import settle_commit
from transom.settings.service import ServiceSettings

TEMPLATE = {"chat_template.jinja": b"a new template"}


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub") as hub:
        yield hub


@pytest.fixture
def start(hub, tmp_path):
    """Starts a service by hand, and returns a client for it, which also has its log."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("TRANSOM_")}

    def start(role, *flags, port=None):
        port = port or free_port()
        log = tmp_path / f"{port}.log"
        command = [*TRANSOM, role, MODEL, f"--port={port}", *flags]
        with log.open("w") as file:
            process = subprocess.Popen(command, env=variables | hub.variables, stderr=file)
        running.callback(process.wait)
        running.callback(process.kill)
        http = running.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False))
        http.log = log.read_text
        return http

    with ExitStack() as running:
        yield start


def worker_of(router):
    with suppress(httpx.TransportError):
        return next(iter(router.get("/status").json()["workers"]), None)


def test_a_push_during_a_download_mixes_no_commits(hub, mimo_folder):
    templates = {"chat_template.jinja": b"old", "additional_chat_templates/tool_use.jinja": b"for tools"}
    first = hub.push(mimo_folder, templates)
    hub.after_download = lambda: hub.push(mimo_folder, TEMPLATE)
    program = f"from transom.hub import *; print(fetch_model('{MODEL}', weights=True))"
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | hub.variables, text=True
    )
    folder = Path(output.strip())
    assert folder.name == first
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
    assert files == hub.commits[first]
    offline = os.environ | hub.variables | {"HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=offline, text=True) == output


@pytest.mark.long
def test_a_router_takes_no_worker_of_another_commit(hub, start, mimo_folder):
    old, port, request = hub.push(mimo_folder), free_port(), {"prompt": "hi", "max_tokens": 1}
    decode_url = f"--decode-url=http://127.0.0.1:{port}"
    early = start("router", decode_url)
    wait_for(lambda: worker_of(early))
    new = hub.push(mimo_folder, TEMPLATE)
    hub.refs["v2"] = new
    start("decode", *SMALL, "--kv-memory=8MiB", port=port)

    wait_for(lambda: worker_of(early)["ready"] or "commit" in worker_of(early)["problem"])
    refusal = early.post("/v1/completions", json=request)
    conflict = f"it has commit {new} of the model, and the router has {old}"
    assert refusal.status_code == 503 and conflict in refusal.text
    assert conflict in worker_of(early)["problem"]
    assert early.log().count(f"refused the decode worker at http://127.0.0.1:{port}: {conflict}") == 1

    hub.push(mimo_folder)
    pinned = start("router", decode_url, "--revision=v2")
    wait_for(lambda: is_ready(pinned))
    assert pinned.post("/v1/completions", json=request).status_code == 200
    assert worker_of(pinned)["commit"] == new
    assert worker_of(pinned)["store"] is None  # a worker that is started by hand has none
    assert early.get("/accepting").status_code == 503  # so a rolling restart sends it no clients


@pytest.mark.long
def test_services_that_start_after_a_push_take_the_running_commit(hub, start, mimo_folder):
    old, router_port, decode_port = hub.push(mimo_folder), free_port(), free_port()
    router_url, decode_url = (f"http://127.0.0.1:{port}" for port in (router_port, decode_port))
    secret, decoders = "--internal-secret=hush", f"--decode-url={decode_url}"
    first = start("router", decoders, secret, f"--revision-from={router_url} {decode_url}", port=router_port)
    wait_for(lambda: worker_of(first))
    assert first.get("/internal/commit").status_code == 401
    hub.push(mimo_folder, TEMPLATE)
    start("decode", *SMALL, "--kv-memory=8MiB", secret, f"--revision-from={router_url}", port=decode_port)
    wait_for(lambda: is_ready(first))
    assert worker_of(first)["commit"] == old
    second = start("router", decoders, secret, f"--revision-from={decode_url}")
    wait_for(lambda: is_ready(second))

    settings = ServiceSettings(internal_secret="hush", revision_from=router_url)
    assert settle_commit(MODEL, replace(settings, revision="v2")).revision == "v2"
    with pytest.raises(SetupError, match="neither a folder nor"):  # another model is left to the hub
        settle_commit("no such name", settings)


@pytest.mark.long
def test_serve_keeps_its_commit_and_a_store_gives_no_kv_of_other_weights(hub, mimo_folder, tmp_path):
    weights = safetensors.torch.load_file(mimo_folder / "model.safetensors")
    tuned = safetensors.torch.save({name: tensor * 1.01 for name, tensor in weights.items()})
    old, prompt = hub.push(mimo_folder), random_tokens(100, seed=0)
    flags = [*SMALL, "--kv-memory=8MiB", f"--store={tmp_path}/store", *ONE_WORKER]
    with Server(MODEL, *flags, **hub.variables) as server:
        hub.push(mimo_folder, {"model.safetensors": tuned})
        before = server.workers()[0]["pid"]
        psutil.Process(before).kill()
        wait_for(lambda: server.workers()[0]["pid"] not in (before, None))
        server.wait_until_idle()
        assert server.workers()[0]["commit"] == old
        assert cached(server.complete(prompt, 1)) == 0
        server.wait_until_idle()
    for revision, hit in (("main", 0), (old, 96)):
        with Server(MODEL, *flags, TRANSOM_REVISION=revision, **hub.variables) as server:
            assert cached(server.complete(prompt, 1)) == hit


@pytest.mark.parametrize("command", ["serve", "router", "plan"])
def test_an_unknown_revision_is_named(hub, mimo_folder, tmp_path, command):
    hub.push(mimo_folder)
    (trace := tmp_path / "trace.jsonl").write_text(
        '{"timestamp": 0, "input_length": 9, "output_length": 1, "hash_ids": [0]}\n'
    )
    flags = {"router": [f"--workers-file={os.devnull}"], "plan": [f"--trace={trace}"]}.get(command, [])
    variables = os.environ | hub.variables | {"TRANSOM_PORT": "0", "TRANSOM_REVISION": "v9"}
    result = subprocess.run(
        [*TRANSOM, command, MODEL, *flags], env=variables, capture_output=True, timeout=60
    )
    assert result.returncode == 78 and b"config.json at revision v9" in result.stderr


def test_a_folder_has_no_revisions(mimo_folder):
    for fetch in (fetch_config, lambda *arguments: fetch_model(*arguments, weights=False)):
        with pytest.raises(SetupError, match="--revision v1 needs a Hugging Face name"):
            fetch(str(mimo_folder), "v1")


def test_a_snapshot_keeps_its_commit_through_a_link_to_it_or_from_it(tmp_path):
    snapshots, real, linked = tmp_path / "snapshots", "a" * 40, "b" * 40
    for folder in (snapshots / real, tmp_path / "elsewhere"):
        folder.mkdir(parents=True)
    (tmp_path / "model").symlink_to(snapshots / real)
    (snapshots / linked).symlink_to(tmp_path / "elsewhere")
    assert commit_of(tmp_path / "model") == real and commit_of(snapshots / linked) == linked
    assert commit_of(tmp_path / "elsewhere") is None
