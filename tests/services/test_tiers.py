"""Host memory, a directory and rebuilds, through HTTP and real processes."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import anthropic
import openai
import pytest

from benchmarks.stack import wait_for
from tests.seeded import small_mimo
from tests.seeded.oracle import assert_greedy, random_tokens
from tests.services.server import SMALL, Server, cached, engine_of, ids
from tests.services.tiers import Model

SEEDS = count()


def objects(store, pool):
    return sorted(store.rglob(f"*.{pool}.*"))


@pytest.mark.long
def test_every_tier_a_restart_and_a_rebuild_give_exact_output_and_only_to_its_tenant(mimo_folder, tmp_path):
    model, keys = Model.small(mimo_folder), ["none", "b", "c", "d"]
    flags = [f"--store={tmp_path}", "--admin-key=root"]

    def ask_as(key):
        server.client.api_key = key
        try:
            return model.ask(server)
        finally:
            server.client.api_key = "none"

    with model.serve(*flags, "--host-kv-memory=512MiB", *(f"--api-key={key}" for key in keys)) as server:
        server.http.headers["x-api-key"] = "root"
        assert model.ask(server, cache_salt="windowless") == {}
        server.wait_until_idle()
        lost_windows = objects(tmp_path, "window")
        assert model.ask(server) == ask_as("b") == {}
        model.flush(server, 0)
        assert ask_as("c") == {}
        assert model.ask(server) == {"host": model.hit}
        assert model.report["predicted_tokens"] == model.hit
        assert server.metric("hit_tokens_total", tier="host") == model.hit

    for path in lost_windows:
        path.unlink()
    with model.serve(*flags, TRANSOM_API_KEY=" ".join(keys)) as server:
        server.http.headers["x-api-key"] = "root"
        rebuilt = model.ask(server, cache_salt="windowless")
        assert rebuilt == {"store": model.hit - model.replay, "rebuilt": model.replay}
        assert server.metric("window_misses_total", remedy="rebuilt") == 1
        model.flush(server, 1, windows_only=True)
        read = server.workers("prefill")[0]["store"]["read_bytes"]
        assert model.ask(server, cache_salt="windowless") == {"device": model.hit}
        window_bytes = model.layout.window_pages * model.layout.window_page_bytes
        assert server.workers("prefill")[0]["store"]["read_bytes"] - read == window_bytes
        assert [ask_as(key) for key in ("d", "b")] == [{}, {"store": model.hit}]

        with pytest.raises(openai.AuthenticationError):
            ask_as("stranger")
        assert server.anthropic.models.list().data[0].id == server.model
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic.with_options(api_key="e").messages.create(model="", max_tokens=1, messages=[])


@pytest.fixture(scope="module")
def running(mimo_folder, tmp_path_factory):
    model, store = Model.small(mimo_folder), tmp_path_factory.mktemp("store")
    with model.serve(f"--store={store}", "--store-timeout=3") as server:
        yield model, server, store
        assert "Traceback" not in server.log()


@pytest.fixture
def only_in_the_store(running):
    """Yields the prompt's full objects. Afterwards the store must serve the prompt again."""
    model, server, store = running
    model.change_prompt(random_tokens(len(model.prompt), f"prompt {next(SEEDS)}"))
    before = set(objects(store, "full"))
    assert model.ask(server) == {}
    server.wait_until_idle()
    full = sorted(set(objects(store, "full")) - before, key=lambda path: -path.stat().st_mtime_ns)
    model.flush(server, next(SEEDS))
    yield full
    wait_for(
        lambda: not any(server.workers("prefill")[0]["store"][f"{op}_problem"] for op in ("read", "write"))
    )
    model.ask(server)
    model.flush(server, next(SEEDS))
    assert model.ask(server) == {"store": model.hit}


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_a_damaged_object_costs_only_a_miss(running, only_in_the_store, damage):
    (model, server, _), path = running, only_in_the_store[30]
    content = path.read_bytes()
    path.write_bytes(
        content[:-9] if damage == "truncate" else content[:500] + bytes([content[500] ^ 4]) + content[501:]
    )
    if damage == "delete":
        path.unlink()
    assert 0 < model.ask(server)["store"] < model.hit
    assert server.metric("store_missing_pages_total", server.workers("prefill")[0]["url"]) > 0


def test_a_store_that_hangs_costs_only_a_miss(running, only_in_the_store):
    (model, server, _), path = running, only_in_the_store[0]
    path.unlink()
    os.mkfifo(path)
    model.ask(server)
    prefiller = server.workers("prefill")[0]
    assert "no answer within 3 s" in prefiller["store"]["read_problem"]
    assert server.metric("store_sick", prefiller["url"], direction="read") == 1
    os.close(os.open(path, os.O_WRONLY | os.O_NONBLOCK))


def test_a_disk_that_takes_no_more_still_gives_hits(running, only_in_the_store, request):
    model, server, store = running
    engine = engine_of(server.workers("prefill")[0])
    limits = engine.rlimit(resource.RLIMIT_FSIZE)
    engine.rlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    request.addfinalizer(lambda: engine.rlimit(resource.RLIMIT_FSIZE, limits))
    model.flush(server, next(SEEDS))
    assert "too large" in server.workers("prefill")[0]["store"]["write_problem"]
    assert model.ask(server) == {"store": model.hit} and not (store / "transom-kv/incoming").exists()


def test_another_salt_misses_in_the_store(running, only_in_the_store):
    assert running[0].ask(running[1], cache_salt="tenant") == {}


def test_the_next_turn_finds_the_answer_in_the_store(running, mimo):
    _, server, _ = running
    prompt = random_tokens(100, seed="turn")
    history = prompt + ids(server.complete(prompt, 100)) + [1, 2, 3]
    server.wait_until_idle()
    response = server.complete(history)
    assert_greedy(mimo, history, ids(response))
    assert (cached(response), response.kv_report["store_tokens"], response.kv_report["predicted_tokens"]) == (
        192,
        96,
        192,
    )


@pytest.mark.long
def test_a_full_decoder_takes_kv_into_host_memory_over_tcp(tmp_path):
    """Its window pages are padded, so NIXL must keep their size and their stride apart."""
    mimo = small_mimo.build_model(pattern=small_mimo.PADDED_PATTERN)
    flags = ["--kv-memory=16MiB", "--host-kv-memory=16MiB", "--max-running=1"]
    with Server(small_mimo.save(mimo, tmp_path), *SMALL, *flags, UCX_TLS="tcp") as server:
        stream, prompt = server.complete("hi", 3000, stream=True), random_tokens(203, seed=0)
        next(stream)
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(server.complete, prompt)
            wait_for(lambda: server.workers("decode")[0]["host_pools"]["full"]["pinned"] >= 26)
            wait_for(lambda: not server.workers("prefill")[0]["running"])
            assert not waiting.done()
            stream.close()
            assert_greedy(mimo, prompt, ids(waiting.result()))
        server.wait_until_idle()
        assert_greedy(mimo, prompt[::-1], ids(server.complete(prompt[::-1])))  # straight to the device
        assert server.log().count("frames of 5 full or 1 window pages") == 4
