"""Both page kinds in the same bytes."""

import random
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.capacity import MIMO_V25_PRO
from tests.engine.local import LocalEngine
from tests.seeded import small_mimo
from tests.seeded.oracle import assert_greedy, random_tokens
from transom.engine.hardware.arena import allocate_arena
from transom.engine.share import fullest_layout, rank_share
from transom.kernels.operands import FP8
from transom.kv.frames import size_arena
from transom.kv.pool import PagePool
from transom.models.parallel import Group
from transom.wire.messages import Sampling


def random_spec(rng):
    def shape(like, layers):
        heads, dims = (
            rng.choice([1, 2, 3, 4, 8, 12]),
            rng.choice([(192, 128), (64, 64), (256, 256), (80, 80)]),
        )
        return replace(
            like, layers=layers, kv_heads=heads, query_heads=48, key_dim=dims[0], value_dim=dims[1]
        )

    full, windowed = (
        shape(MIMO_V25_PRO.full, rng.randint(1, 30)),
        shape(MIMO_V25_PRO.windowed, rng.randint(1, 70)),
    )
    if rng.random() < 0.1:
        windowed = replace(windowed, layers=0, window=None)
    return replace(MIMO_V25_PRO, full=full, windowed=windowed)


def test_on_every_rank_pages_are_aligned_and_keep_to_their_frame_and_to_the_memory():
    rng = random.Random(0)
    for _ in range(100):
        spec, tp, page_size = random_spec(rng), rng.choice([1, 2, 3, 5, 8, 16]), rng.choice([4, 16, 64])
        dtype, memory = rng.choice([torch.float32, torch.bfloat16, FP8]), rng.randrange(1 << 40, 1 << 41)
        size = size_arena(fullest_layout(spec, tp, page_size, dtype.itemsize), memory, ranks=tp)
        for rank in range(tp):
            own, empty = rank_share(spec, Group(rank, tp)), partial(torch.empty, dtype=dtype, device="meta")
            values, pools = allocate_arena(own, page_size, dtype, size, empty)
            assert values.nbytes <= memory / tp and bool(len(pools["window"])) == bool(spec.windowed.layers)
            for name, pool in pools.items():
                if len(pool):
                    assert len(pool) == size.numbers(name) and len(pool) * pool.stride(0) == len(values)
                    assert pool[0].is_contiguous() and pool.stride(0) * dtype.itemsize % 128 == 0
                    assert pool[0].numel() <= pool.stride(0)
                    assert rank < tp - 1 or len(pool) * pool[0].nbytes > 0.85 * memory / tp


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    model = small_mimo.build_model(pattern=small_mimo.PADDED_PATTERN)
    return model, small_mimo.save(model, tmp_path_factory.mktemp("padded"))


def watch_frames(engine, monkeypatch):
    """Count, by tier, the frames that pass from one kind to the other. Each is filled with NaN as it does."""
    kinds, changes, take_frame = {}, Counter(), PagePool.take_frame
    memories = {"device": engine.runner.arena, "host": engine.runner.host.arena}
    caches = {tier: engine.scheduler.tiers.caches[tier] for tier in memories}
    places = {pool: (tier, name) for tier, cache in caches.items() for name, pool in cache.pools.items()}

    def take(pool):
        (tier, name), frame = places[pool], take_frame(pool)
        memories[tier].view(caches[tier].size.frames, -1)[frame] = torch.nan
        changes[tier, name] += kinds.get((tier, frame), name) != name
        kinds[tier, frame] = name
        return frame

    monkeypatch.setattr(PagePool, "take_frame", take)
    return changes


@pytest.mark.parametrize(("host", "mtp"), [("0", 0), ("5MiB", 0), ("3MiB", 3)])
def test_output_is_exact_as_frames_change_kind(padded, drafter, drafter_folder, monkeypatch, host, mtp):
    """Short prompts are mostly windows, and long ones mostly full pages."""
    model, folder = (drafter, drafter_folder) if mtp else padded
    engine = LocalEngine(folder, kv_memory="2MiB", host_kv_memory=host, mtp=mtp, drafting="always")
    window = engine.runner.pools["window"]
    assert mtp or window.stride(0) > window[0].numel()
    changes = watch_frames(engine, monkeypatch)
    for turn, (count, length) in enumerate([(12, 20), (3, 400), (12, 20)]):
        prompts = [random_tokens(length + number, f"{turn} {number}") for number in range(count)]
        outputs = engine.generate(prompts, [Sampling(6)] * count)
        for prompt, output in zip(prompts, outputs, strict=True):
            assert_greedy(model, prompt, output, 6)
        assert engine.generate(prompts[::-1], [Sampling(6)] * count) == outputs[::-1]
    tiers = ["device"] if host == "0" else ["device", "host"]
    assert all(changes[tier, name] >= 3 for tier in tiers for name in ("full", "window")), changes
    assert all(any(getattr(hit, f"{tier}_tokens") for hit in engine.hits) for tier in tiers)
