"""What a router makes of a worker's account of its memory."""

from dataclasses import replace

import pytest

from transom.kv.frames import PoolUse, size_arena
from transom.kv.layout import KVLayout
from transom.wire.status import EngineInfo, Load, RankMemory, WorkerInfo
from transom_router.fleet.worker import Domain, Worker

# A frame holds four full pages or one window page, and a request has three window pages.
HYBRID = KVLayout(page_size=8, window=17, full_page_bytes=100, window_page_bytes=400)
MEMORY = 120 * 400


def decoder(layout, *loads, window_memory=None, max_running=4096):
    arena, ranks = size_arena(layout, MEMORY, window_memory), [RankMemory(0, "", b"", None)]
    engine = EngineInfo("", "", layout, "", 4096, max_running, 0, 1.0, (0, 4096), ranks, arena)
    info = WorkerInfo("d", "decode", 1, engine)
    return Domain(Worker("decode", "url", print, info, dict(enumerate(loads))), "d", 0, engine, 0, 0)


@pytest.mark.parametrize(
    ("layout", "settings", "length", "most"),
    [
        (HYBRID, {}, 32, 30),  # four frames each, of which full pages alone would count one
        (HYBRID, {}, 288, 10),
        (HYBRID, {"max_running": 7}, 32, 7),
        (HYBRID, {"window_memory": 12 * 400}, 32, 4),
        (HYBRID, {"window_memory": 90 * 400}, 320, 3),
        (replace(HYBRID, window=None, window_page_bytes=0), {}, 32, 120),
    ],
)
def test_a_decoder_is_full_when_both_kinds_of_pages_fill_its_arena(layout, settings, length, most):
    def is_full(running):
        return decoder(layout, Load(decoding=running, decoding_keys=running * length), **settings).is_full(
            length
        )

    assert [is_full(running) for running in (0, most - 1, most)] == [False, False, True]


def test_the_status_sums_frames_over_domains_and_says_what_fills_one():
    load = Load(frames=PoolUse(120, 100, 15, 4, 1), host_frames=PoolUse(9, 9))
    status = decoder(HYBRID, load, load).worker.status()
    assert status["frames"] == {"total": 240, "free": 200, "cached": 30, "pinned": 8, "quarantined": 2}
    assert status["host_frames"]["free"] == 18 and status["pages_per_frame"] == {"full": 4, "window": 1}
    assert Worker("decode", "url", print).status()["pages_per_frame"] is None
