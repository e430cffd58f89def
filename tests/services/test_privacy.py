"""What a server leaves behind, whom it trusts with secrets, and where it listens, by default."""

import os
import shutil
import signal
import subprocess

import openai
import psutil
import pytest

from benchmarks.stack import wait_for
from tests.seeded.oracle import random_tokens
from tests.services.server import ONE_WORKER, SMALL, TRANSOM, Server, frozen, has_ended, ranks_of
from tests.services.sockets import listening_beyond_loopback
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.write import write_checkpoint
from transom_cli.main import main
from transom_cli.serve.private_store import clear_abandoned, private_store

PROMPT = random_tokens(100, seed=0)
SECRETS = {"TRANSOM_API_KEY": "none", "TRANSOM_ADMIN_KEY": "boss", "TRANSOM_INTERNAL_SECRET": "hush"}


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """The user's cache folder, with the kernels that are already compiled and a store from before."""
    root = tmp_path_factory.mktemp("cache") / "transom"
    (root / "store/transom-kv").mkdir(parents=True)
    (root / "store/transom-kv/kept").touch()
    kernels = os.path.expanduser(f"{os.environ.get('XDG_CACHE_HOME', '~/.cache')}/transom/kernels")
    os.makedirs(kernels, exist_ok=True)
    (root / "kernels").symlink_to(kernels)
    return root


@pytest.fixture(scope="module")
def server(caches, tmp_path_factory):
    write_checkpoint(folder := tmp_path_factory.mktemp("mimo"), CheckpointSettings())
    server = Server(folder, *SMALL, "--kv-memory=32MiB", "--decode-tp=2", HF_TOKEN="made-up", **SECRETS)
    del server.variables["TRANSOM_STORE"]
    server.variables["XDG_CACHE_HOME"] = str(caches.parent)
    with server:
        server.http.headers["authorization"] = "Bearer boss"
        server.complete(PROMPT, 1)
        server.wait_until_idle()
        yield server


def stored(caches):
    return {path.relative_to(caches).parts[0] for path in caches.rglob("*.full.*")}


def start_and_fail(caches, tmp_path):
    command = [*TRANSOM, "serve", str(tmp_path / "absent"), "--port=0"]
    result = subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": str(caches.parent)}, timeout=60)
    assert result.returncode == 78


def test_every_socket_is_on_loopback(server):
    assert listening_beyond_loopback(server) == []


def test_each_service_has_only_its_own_secrets_and_none_on_its_command_line(server):
    for service in psutil.Process(server.process.pid).children():
        is_router, variables = "router" in service.cmdline(), service.environ()
        for process in (service, *service.children(recursive=True)):
            assert not any(word.endswith(("boss", "hush", "key=none")) for word in process.cmdline())
        held = variables.keys() & {*SECRETS, "HF_TOKEN"}
        assert held == ({*SECRETS} if is_router else {"TRANSOM_INTERNAL_SECRET"})


def test_a_start_clears_what_a_crash_left_and_not_what_is_in_use(server, caches, tmp_path):
    [own] = stored(caches)
    assert (caches / own).stat().st_mode & 0o777 == 0o700
    shutil.copytree(caches / own, caches / f"{own}-crashed", symlinks=True)  # nobody holds a copy's lock
    (caches / "transom-serve-link").symlink_to(caches / "store")
    assert len(stored(caches)) == 2
    start_and_fail(caches, tmp_path)
    assert stored(caches) == {own} and (caches / "store/transom-kv/kept").exists()


def test_a_folder_that_is_only_named_like_a_private_store_is_left_alone(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for name in ("transom-serve-kv/transom-kv", "transom/transom-serve-20260101/logs"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name).with_name("lock").touch()
    before = set(tmp_path.rglob("*"))
    with private_store() as own:
        (own / "transom-kv").mkdir()
        clear_abandoned()
        assert (own / "transom-kv").exists()
    assert set(tmp_path.rglob("*")) == before


def test_the_store_outlives_a_worker_and_goes_once_sigterm_has_let_the_streams_end(server, caches):
    first = server.workers("prefill")[0]["pid"]
    psutil.Process(first).kill()
    wait_for(lambda: server.workers("prefill")[0]["pid"] not in (first, None))
    server.wait_until_idle()
    assert server.complete(PROMPT, 1).kv_report["store_tokens"] == 96

    stream = server.complete("hi", 100, stream=True, stream_options={"include_usage": True})
    next(stream)
    processes = server.processes()
    with frozen(ranks_of(server.workers("decode")[0])[0]):
        server.process.terminate()
        wait_for(lambda: "draining 1 requests" in server.log() or server.process.poll() is not None)
    assert list(stream)[-1].usage.completion_tokens == 100
    server.process.wait(30)
    wait_for(lambda: all(map(has_ended, processes)))
    assert stored(caches) == set()
    assert (caches / "store/transom-kv/kept").exists()


@pytest.mark.long
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGKILL])
def test_no_ending_leaves_a_process_or_kv_past_the_next_start(mimo_folder, caches, tmp_path, ending):
    flags = [*SMALL, "--kv-memory=32MiB", *ONE_WORKER]
    with Server(mimo_folder, *flags, TRANSOM_STORE="", XDG_CACHE_HOME=str(caches.parent)) as server:
        others = stored(caches)
        server.complete(PROMPT, 1)
        server.wait_until_idle()
        [own] = stored(caches) - others
        processes, stream = server.processes(), server.complete("hi", 3000, stream=True)
        assert len(processes) == 4  # the supervisor, the router, a front and its engine
        next(stream)
        server.process.send_signal(ending)
        if ending == signal.SIGINT:
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
            assert server.process.wait(30) == 0 and "Traceback" not in server.log()
        server.process.wait(30)
        wait_for(lambda: all(map(has_ended, processes)))
    assert (caches / own).exists() == (ending == signal.SIGKILL)
    start_and_fail(caches, tmp_path)
    assert not (caches / own).exists()


@pytest.mark.parametrize("blank", ["", " ", "\n", "\t \u00a0"])
@pytest.mark.parametrize("variable", SECRETS)
def test_a_blank_secret_stops_the_start_and_is_named(monkeypatch, capsys, variable, blank):
    def refusal(*arguments):
        monkeypatch.setattr("sys.argv", ["transom", *arguments, "/no/such/model", "--port=0"])
        with pytest.raises(SystemExit, match="78"):
            main()
        return capsys.readouterr().err

    flag = "--" + variable.removeprefix("TRANSOM_").lower().replace("_", "-")
    assert f"{flag} must be" in refusal("serve", flag, blank)
    monkeypatch.setenv(variable, blank)
    for command in ("serve", "router", "prefill", "decode", "encoder"):
        assert f"{variable} is set but blank" in refusal(command)
