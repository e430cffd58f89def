"""KV gets what a measured worst step leaves, on a fake GPU that counts bytes and runs out of them."""

import pytest
import torch

from benchmarks.gpu.seeded import seeded_rank
from tests.engine.fake_gpu.fake_cuda import GIB, FakeCuda
from tests.engine.fake_gpu.steps import SAMPLINGS, SCORED, decoding, prompt, serve
from transom.engine import readiness
from transom.engine.hardware import memory
from transom.engine.runner import ModelRunner
from transom.errors import SetupError
from transom.models.load import weight_bytes
from transom.settings.engine import EngineConfig
from transom.wire.work import MOST_GUESSES, Step


def rank(role="decode", **settings):
    """Two of V2.5's layers, at their real shapes."""
    config = EngineConfig(**{"device": "cuda:1", "tp": 8, "host_kv_memory": "0", "graphs": "off"} | settings)
    return seeded_rank(role, config, layers=2)


def kv_bytes(engine):
    return engine.runner.arena.nbytes


def press(engine, role):
    """Full batches of every kind, and then random ones."""
    limits = engine.scheduler_config
    for sampling in SAMPLINGS if role == "decode" else ():
        rows = [decoding(slot, 3, sampling) for slot in range(1, limits.max_running)]
        engine.runner.launch(Step([*rows, prompt(0, limits.chunk_size, SCORED)], drafting=True))()
    rebuild = prompt(0, limits.chunk_size)
    rebuild.depth = 2
    engine.runner.launch(Step([rebuild]))()
    assert len(list(serve(engine, role, 20))) == 20


@pytest.mark.long
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_default_settings_fill_the_gpu_and_no_step_needs_more(role):
    with FakeCuda() as cuda:
        engine = rank(role, graphs="auto")
        held = cuda.reserved
        press(engine, role)
    assert cuda.reserved - held < 0.02 * GIB and GIB < cuda.free < 1.5 * GIB
    config, running = EngineConfig(tp=8), engine.scheduler_config.max_running
    assert running == {"prefill": 256, "decode": 4096}[role]
    weights = weight_bytes(engine.spec, torch.bfloat16, 8, 1)
    foreseen = memory.estimate_room(engine.spec, config, cuda.total, running) - weights  # by the doctor
    assert {"prefill": 68, "decode": 62}[role] * GIB < foreseen < kv_bytes(engine) < foreseen + 5 * GIB


def test_it_catches_a_warm_up_that_is_not_the_worst(monkeypatch):
    monkeypatch.setattr(readiness, "_largest_step", lambda *_: [1])
    monkeypatch.setattr(readiness, "_guessing_rows", lambda *_: [decoding(0)])
    monkeypatch.setattr(memory, "spare_bytes", lambda _: GIB // 3)
    with FakeCuda():
        engine = rank(max_running=256)
        with pytest.raises(torch.OutOfMemoryError):
            press(engine, "decode")


@pytest.mark.parametrize("neighbours", [0, 38 * GIB])
def test_a_worker_keeps_to_its_share_whether_or_not_its_neighbour_has_started(neighbours):
    with FakeCuda(neighbours=neighbours) as cuda:
        engine = rank("prefill", gpu_share=0.5)
        press(engine, "prefill")
    assert 0.44 * cuda.total < cuda.total - cuda.free - neighbours < 0.5 * cuda.total


def test_a_worker_takes_only_what_other_programs_leave():
    with FakeCuda(neighbours=60 * GIB) as cuda:
        press(rank("prefill"), "prefill")
    assert 0.5 * GIB < cuda.free < GIB


@pytest.mark.parametrize(
    ("total", "settings", "message"),
    [
        (4.2, {}, r"no room for KV: of 4.2 GiB on cuda:1, weights take 1\.\d"),
        (8, {"kv_memory": "46GiB"}, "the largest step, --kv-memory and --host-kv-memory do not fit"),
    ],
)
def test_what_would_run_out_under_load_stops_the_start(total, settings, message):
    with FakeCuda(total=int(total * GIB)), pytest.raises(SetupError, match=message):
        rank("prefill", **settings)


def test_a_given_kv_memory_must_leave_a_little_for_nixl():
    with FakeCuda() as cuda:
        rank("prefill", kv_memory="8GiB")
    with FakeCuda(total=cuda.total - cuda.free + GIB // 10), pytest.raises(SetupError, match="would be left"):
        rank("prefill", kv_memory="8GiB")


@pytest.mark.parametrize(
    ("spare", "least", "most", "settings"),
    [
        (0.3, 256, 256, {}),
        pytest.param(6, 400, 2700, {}, marks=pytest.mark.long),
        pytest.param(
            6, 256, 2700, {"tp": 1, "dp": 32, "nodes": 4, "rendezvous": "unused:1"}, marks=pytest.mark.long
        ),
    ],
)
def test_the_default_max_running_takes_only_what_a_given_kv_memory_leaves(spare, least, most, settings):
    with FakeCuda() as cuda:
        rank(kv_memory="256GiB", max_running=256, **settings)
    with FakeCuda(total=cuda.total - cuda.free + int(spare * GIB)):
        assert least <= rank(kv_memory="256GiB", **settings).scheduler_config.max_running <= most


def test_the_warm_up_of_a_worker_with_few_places_has_no_more_drafts_than_a_real_step(monkeypatch):
    drafts, launch = set(), ModelRunner.launch

    def spy(self, step, **options):
        drafts.update(row.drafts for row in step.rows)
        return launch(self, step, **options)

    monkeypatch.setattr(ModelRunner, "launch", spy)
    with FakeCuda():
        rank(max_running=2)
    assert max(drafts) == MOST_GUESSES
