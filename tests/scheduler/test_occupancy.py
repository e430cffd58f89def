"""The metrics of a real scheduler's memory, on which decoders scale."""

import random
from dataclasses import replace

import pytest

from tests.router.fleet.simulation import LAYOUT, Cost, World
from transom.kv.cache import KVCache
from transom.kv.frames import size_arena
from transom.settings.limits import SchedulerConfig
from transom.worker.metrics import worker_registry

MEMORY = 200 * LAYOUT.window_page_bytes
STATES = ("free", "cached", "pinned", "quarantined")


def reader(worker):
    registry = worker_registry("decode", [worker.scheduler.load()], lambda: worker.info.engine)
    return lambda name, **labels: registry.get_sample_value(f"transom_{name}", {"role": "decode"} | labels)


@pytest.mark.parametrize(
    ("layout", "window_memory", "max_running", "prompt", "output", "limit"),
    [
        pytest.param(LAYOUT, None, 4096, 150, 300, "memory", id="windows fill it"),
        pytest.param(LAYOUT, None, 4096, 2000, 100, "memory", id="full pages fill it"),
        pytest.param(replace(LAYOUT, window=1025), None, 4096, 20, 1200, "memory", id="claims fill it"),
        pytest.param(LAYOUT, MEMORY // 8, 4096, 150, 100, "memory", id="a fixed split"),
        pytest.param(LAYOUT, None, 4, 150, 100, "max_running", id="few places"),
    ],
)
def test_occupancy_nears_one_when_requests_wait_whatever_they_wait_for(
    layout, window_memory, max_running, prompt, output, limit
):
    world, rng, arena = World(0, 0), random.Random(0), size_arena(layout, MEMORY, window_memory)
    config = SchedulerConfig("test", 256, 4096, max_running, 4096, local_prefill_tokens=4096)
    decoder = world.add_worker("decode", KVCache(layout, arena), config, Cost(token=1e-6))
    world.wait(1)
    assert reader(decoder)("occupancy", limit=limit) == 0

    calls, shares = [], []
    while not reader(decoder)("waiting_requests"):
        shares.append(reader(decoder)("occupancy", limit=limit))
        calls.append(world.send(rng.choices(range(256), k=prompt), output))
        world.clock.run(world.clock.now + 0.012)
        assert len(calls) < 200
    assert shares[1] < 0.3 and 0.9 < reader(decoder)("occupancy", limit=limit) <= 1

    world.finish(*calls)
    world.wait(1)
    read = reader(decoder)
    frames = {state: read("kv_frames", state=state) for state in STATES}
    assert sum(frames.values()) == arena.frames and frames["pinned"] == read("occupancy", limit=limit) == 0
    kinds = [
        read("kv_pages", pool=p, state="cached") / read("kv_pages_per_frame", pool=p)
        for p in ("full", "window")
    ]
    assert min(kinds) > 0 and sum(kinds) <= frames["cached"]
