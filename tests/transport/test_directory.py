import multiprocessing
import os
import queue
import random
import shutil
import time

import numpy as np
import pytest
import torch

from transom.errors import SetupError
from transom.models.parallel import Heads
from transom.settings.store import MooncakeAddress, StoreConfig
from transom.transport.store import client, directory
from transom.transport.store.backend import Standing
from transom.transport.store.directory import DirectoryStore
from transom.wire.work import Span, StoreCall

KEYS = [bytes([number]) * 16 for number in range(4)]
# Stored by format 2: both heads of the full page with key 0x01… and the 16-bit values 0 to 7.
RELEASED = {
    "01" * 16 + ".full.0.v2": (
        "54524b56020000000101010101010101010101010101010108000000000000000000000000000000"
        "0000000000000000a107b7b4132cc6015fd75947915d14640000010002000300"
    ),
    "01" * 16 + ".full.1.v2": (
        "54524b56020000000101010101010101010101010101010108000000000000000100000000000000"
        "000000000000000078a6a171788b70a63e38f161050903450400050006000700"
    ),
}


def now():
    return time.time_ns() // 1000


def put(store, names, contents):
    return store.put(names, [[content] for content in contents], [Standing(now())] * len(names))


class Pool:
    def __init__(self, folder, timeout=30, heads=range(2)):
        self.pages, self.ended = torch.arange(64, dtype=torch.int16).view(8, 2, 4), queue.Queue()
        self.pages -= self.pages[1, 0, 0].item()
        self.pages = self.pages[:, heads].contiguous()
        held = dict.fromkeys(("full", "window"), Heads(heads, heads))
        pools = {tier: {"full": self.pages, "window": self.pages} for tier in ("device", "host")}
        self._client = client.StoreClient(DirectoryStore(folder, 1 << 20), pools, held, timeout)

    def call(self, op, keys, pages=(), pool="full", tier="host"):
        spans = [Span(len(keys), 0, now(), b"", 0)] if op == "put" else []
        self._client.submit(StoreCall(op, pool, keys, tier, pages, spans), self.ended.put)
        return self.ended.get(timeout=60)


def path_of(folder, key):
    [path] = folder.rglob(f"{key.hex()}.full.1.*")
    return path


@pytest.mark.parametrize("through_a_buffer", [False, True])
def test_pages_come_back_whole_in_their_own_pool_only(tmp_path, monkeypatch, through_a_buffer):
    """As on a GPU, or as in host memory."""
    tier = "device" if through_a_buffer else "host"
    monkeypatch.setattr(client, "_is_addressable", lambda pool: not through_a_buffer)
    pool = Pool(tmp_path)
    assert pool.call("put", KEYS[:3], [0, 1, 2], tier=tier).found == [False] * 3
    assert pool.call("get", KEYS, [7, 6, 5, 4], tier=tier).found == [True, True, True, False]
    assert torch.equal(pool.pages[[7, 6, 5]], pool.pages[:3])
    assert pool.call("touch", KEYS[:1], pool="window").found == [False]
    assert (tmp_path / "transom-kv").stat().st_mode & 0o077 == 0


def test_what_two_ranks_store_is_one_page_for_a_single_rank(tmp_path):
    whole, first, second = (Pool(tmp_path, heads=heads) for heads in (range(2), range(1), range(1, 2)))
    first.call("put", KEYS[:1], [3])
    assert whole.call("touch", KEYS[:1]).found == whole.call("get", KEYS[:1], [5]).found == [False]
    second.call("put", KEYS[:1], [3])
    assert whole.call("get", KEYS[:1], [5]).found == [True] and torch.equal(whole.pages[5], whole.pages[3])


def test_a_released_directory_opens_whole_and_takes_more(tmp_path):
    (root := tmp_path / "transom-kv").joinpath("01").mkdir(parents=True)
    (root / "identity").symlink_to("ab" * 16)
    (root / "usage").write_bytes(b"%32d" % 8192)
    for name, content in RELEASED.items():
        (root / "01" / name).write_bytes(bytes.fromhex(content))
    pool = Pool(tmp_path)
    assert pool.call("put", KEYS[:3], [0, 1, 2]).found == [False, True, False]
    assert pool.call("get", [KEYS[1]], [5]).found == [True]
    assert pool.pages[5].flatten().tolist() == list(range(8))
    assert int((root / "usage").read_bytes()[:32]) == 6 * 4096


def test_what_is_written_now_is_the_released_format(tmp_path):
    Pool(tmp_path).call("put", KEYS[1:2], [1])
    assert {path.name: path.read_bytes().hex() for path in tmp_path.rglob("*.v2")} == RELEASED


def test_any_damage_is_a_miss_and_makes_way_for_a_good_copy(tmp_path):
    pool = Pool(tmp_path)
    pool.call("put", KEYS[:2], [0, 1])
    path, good = path_of(tmp_path, KEYS[0]), path_of(tmp_path, KEYS[0]).read_bytes()
    other_head = path.with_name(path.name.replace(".1.", ".0.")).read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for damaged in [
        *flipped,
        b"",
        good[:-1],
        good + b"x",
        path_of(tmp_path, KEYS[1]).read_bytes(),
        other_head,
    ]:
        path.write_bytes(damaged)
        assert pool.call("get", KEYS[:2], [4, 5]).found == [False, True]
        assert pool.call("put", KEYS[:1], [0]).found == [False] and path.read_bytes() == good


def test_a_call_that_hangs_is_reported_at_its_deadline_and_again_when_it_stops(tmp_path):
    pool = Pool(tmp_path, timeout=0.5)
    (tmp_path / "transom-kv/00").mkdir()
    os.mkfifo(pipe := tmp_path / f"transom-kv/00/{KEYS[0].hex()}.full.0.v2")
    pool.call("put", KEYS[1:2], [1])
    before, late = pool.pages.clone(), pool.call("get", KEYS[:2], [4, 5], tier="device")
    assert not late.stopped and "within 0.5 s" in late.error
    pipe.open("wb").close()
    assert pool.ended.get(timeout=60).stopped and torch.equal(pool.pages, before)


def write_for_ever(folder, seed):
    store, rng = DirectoryStore(folder, 400_000), random.Random(seed)
    while True:
        numbers = rng.sample(range(256), 5)
        put(store, [f"{n:02x}" for n in numbers], [np.full(8192, n, np.uint8) for n in numbers])


@pytest.mark.parametrize("swept_at_once", [10, 1000])
def test_writers_killed_at_any_moment_leave_whole_objects_within_the_limit(
    tmp_path, monkeypatch, swept_at_once
):
    monkeypatch.setattr(directory, "_MOST_SWEPT_OBJECTS", swept_at_once)
    context, rng = multiprocessing.get_context("fork"), random.Random(0)
    for seed in range(10):
        writers = [context.Process(target=write_for_ever, args=(tmp_path, 3 * seed + n)) for n in range(3)]
        for writer in writers:
            writer.start()
        for writer in writers:
            time.sleep(rng.uniform(0.01, 0.04))
            writer.kill()
            writer.join()
        objects = list(tmp_path.glob("transom-kv/??/*"))
        assert all(path.read_bytes() == bytes.fromhex(path.name) * 8192 for path in objects)
        assert 8192 * len(objects) <= 400_000
    assert len(objects) > 5


def test_the_least_recently_used_go_first_and_nothing_else_is_touched(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    store, names = DirectoryStore(tmp_path, 10 * 4096), [f"{number:02x}" for number in range(30)]
    for name in names:
        put(store, [name], [np.zeros(4096, np.uint8)])
        store.touch(names[:1], [now()])
    present = [name for name, there in zip(names, store.touch(names), strict=True) if there]
    assert present == names[:1] + names[1 - len(present) :] and 8 <= len(present) <= 10
    assert (tmp_path / "notes.txt").read_text() == "mine"
    assert (
        store.identity == DirectoryStore(tmp_path, 1).identity != DirectoryStore(tmp_path / "b", 1).identity
    )
    shutil.rmtree(tmp_path / "transom-kv")
    put(store, names[:1], [np.zeros(1, np.uint8)])
    assert store.touch(names[:2]) == [True, False]


def test_the_store_flag_is_read_or_its_fault_named():
    assert [StoreConfig(store=text).place() for text in ("none", None, "a b/kv")] == [None, None, "a b/kv"]
    address = StoreConfig(store="mooncake://[::1]/?protocol=rdma&devices=mlx5_0,mlx5_1").place()
    assert address == MooncakeAddress(("::1", 50051), "rdma", "mlx5_0,mlx5_1")
    for text, cause in {"s3://a": "a directory", "mooncake://a:b": "Port", "mooncake://a?x=1": "'x'"}.items():
        with pytest.raises(SetupError, match=cause):
            StoreConfig(store=text)
