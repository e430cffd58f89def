"""A real Mooncake master and real holders, over TCP. It needs the system's libibverbs."""

from itertools import count

import pytest

from benchmarks.master import Master
from benchmarks.stack import wait_for
from tests.seeded.oracle import random_tokens
from tests.services.server import engine_of, frozen, run
from tests.services.sockets import listening_beyond_loopback
from tests.services.tiers import Model
from transom.settings.store import StoreConfig
from transom.transport.store.loopback import stays_on_loopback

SEEDS = count()


def store_of(server):
    return server.workers("prefill")[0]["store"]


def wait_until_well(server):
    wait_for(lambda: not (store_of(server)["read_problem"] or store_of(server)["write_problem"]), 120)


def put_a_new_prompt(model, server):
    model.change_prompt(random_tokens(len(model.prompt), f"prompt {next(SEEDS)}"))
    assert model.ask(server) == {}
    server.wait_until_idle()


def test_a_new_worker_hits_up_to_the_last_page_in_another_s_memory(mimo_folder):
    model, master = Model.small(mimo_folder), Master()
    with master.running(), model.serve(master.flag, "--store-size=512MiB") as first:
        assert model.ask(first) == {}
        first.wait_until_idle()
        with model.serve(master.flag, "--store-size=0", "--host-kv-memory=512MiB") as second:
            assert model.ask(second) == {"store": model.hit}
            assert listening_beyond_loopback(first) == listening_beyond_loopback(second) == []
            assert model.ask(second, cache_salt="tenant") == {}
        model.flush(first, 0, windows_only=True)
        read = store_of(first)["read_bytes"]
        assert model.ask(first) == {"device": model.hit} and store_of(first)["read_bytes"] > read


def test_a_master_that_is_absent_frozen_or_killed_costs_only_misses(mimo_folder):
    model, master = Model.small(mimo_folder), Master()
    with model.serve(master.flag, "--store-size=64MiB", "--store-timeout=2") as server:
        put_a_new_prompt(model, server)
        assert "no Mooncake master answers" in store_of(server)["read_problem"]
        for _ in ("late start", "restart"):
            with master.running() as process:
                wait_until_well(server)
                assert listening_beyond_loopback(server) == []
                put_a_new_prompt(model, server)
                model.flush(server, next(SEEDS))
                assert model.ask(server) == {"store": model.hit}
                model.flush(server, next(SEEDS))
                with frozen(process):
                    assert model.ask(server) == {}
                    assert store_of(server)["read_problem"]
            put_a_new_prompt(model, server)
        assert "lost " not in server.log()


@pytest.mark.parametrize("host_memory", ["0", "16MiB"])
def test_a_holder_that_is_frozen_or_killed_costs_only_misses(mimo_folder, host_memory):
    model, master = Model.small(mimo_folder), Master()
    flags = ["--store-size=0", "--store-timeout=2", f"--host-kv-memory={host_memory}"]
    with (
        master.running(),
        model.serve(master.flag, "--store-size=64MiB", "--prefill=0", "--local-prefill-tokens=1") as holder,
        model.serve(master.flag, *flags) as server,
    ):
        put_a_new_prompt(model, holder)
        with frozen(engine_of(holder.workers()[0])):
            assert model.ask(server) == {}
            assert "no answer within 2 s" in store_of(server)["read_problem"]
        assert model.ask(server) == {"device": model.hit}  # whatever came late did no harm
        wait_until_well(server)
        holder.wait_until_idle()
        put_a_new_prompt(model, holder)
        engine_of(holder.workers()[0]).kill()
        assert model.ask(server) == {}


def test_what_memory_has_no_room_for_comes_back_from_disk(mimo_folder, tmp_path):
    model, master = (
        Model.small(mimo_folder),
        Master("--enable_offload", "--offload_on_evict", "--default_kv_lease_ttl=500"),
    )
    settings = {"HEARTBEAT_INTERVAL_SECONDS": 1, "BUCKET_KEYS_LIMIT": 8, "LOCAL_BUFFER_SIZE_BYTES": 64 << 20}
    variables = {f"MOONCAKE_OFFLOAD_{name}": str(value) for name, value in settings.items()}
    flags = [f"{master.flag}?offload={tmp_path}", "--store-size=16MiB"]
    with master.running(), model.serve(*flags, **variables) as server:
        put_a_new_prompt(model, server)
        while store_of(server)["written_bytes"] < 64 << 20:  # twice what both workers lend
            model.flush(server, next(SEEDS))
            wait_until_well(server)
        assert sum(path.stat().st_size for path in tmp_path.glob("worker-*/**/*")) > 32 << 20
        assert model.ask(server) == {"store": model.hit}
        assert listening_beyond_loopback(server) == []


def test_a_worker_on_loopback_joins_a_distant_master_only_when_told_its_own_address(mimo_folder):
    result = run("serve", mimo_folder, "--port=0", "--store=mooncake://master.invalid")
    assert result.returncode == 78 and "add the option host=ADDRESS" in result.stderr
    named = StoreConfig(store="mooncake://master.invalid?host=worker.invalid")
    assert not stays_on_loopback(named, "127.0.0.1")
    assert not stays_on_loopback(StoreConfig(store="mooncake://master.invalid"), "0.0.0.0")
