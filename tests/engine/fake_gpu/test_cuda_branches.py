"""Whole engines on a fake GPU: every tensor is on the right device, and no step waits for the host."""

import pytest
import torch
import transformers

from benchmarks.gpu.seeded import seeded_rank
from benchmarks.gpu.strict import CaptureError
from tests.engine.fake_gpu.fake_cuda import FakeCuda, WrongDevice
from tests.engine.fake_gpu.steps import serve
from tests.seeded import hybrids
from tests.seeded.families import FAMILIES
from transom.engine import build
from transom.engine.step.batch import Batch
from transom.kernels.device import upload
from transom.models.rope import Rope
from transom.settings.engine import EngineConfig
from transom_decode import DECODE

SMALL = {
    "device": "cuda:1",
    "max_running": 2,
    "chunk_size": 12,
    "max_context": 128,
    "kv_memory": "64MiB",
    "host_kv_memory": "64MiB",
}


def toy(role="decode", **settings):
    return seeded_rank(role, EngineConfig(**SMALL | settings), layers=2, toy=True)


def assert_steps_replay_without_waiting(cuda, engine, role, graphs="auto"):
    with cuda.counting() as counts:
        for step, result in serve(engine, role, 20):
            skips_layers = all(row.depth is not None for row in step.rows) and engine.runner._domains == 1
            assert result.replayed == (graphs != "off" and not skips_layers)
    assert counts["launches"] and not counts["waits"]


@pytest.mark.parametrize(
    ("role", "settings"),
    [
        ("decode", {}),
        ("decode", {"graphs": "off", "kv_dtype": "fp8"}),
        ("prefill", {"tp": 2, "dp": 2, "nodes": 4, "rendezvous": "unused:1"}),
    ],
)
def test_mimo_runs_on_its_own_gpu(role, settings):
    with FakeCuda() as cuda:
        assert_steps_replay_without_waiting(cuda, toy(role, **settings), role, settings.get("graphs"))


@pytest.mark.parametrize("config", FAMILIES, ids=lambda config: config.model_type)
def test_the_other_families_do_too(config, tmp_path):
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with FakeCuda() as cuda:
        engine = build.build_engine(tmp_path, DECODE, EngineConfig(**SMALL))
        assert_steps_replay_without_waiting(cuda, engine, "decode")


@pytest.mark.parametrize(
    "name", ["qwen3-moe fp8", "gpt-oss mxfp4", "gemma4-small int4", "gemma4-moe", "muse-glimmer"]
)
def test_the_newer_families_do_too(name, tmp_path):
    folder, _ = hybrids.publish(name, tmp_path)
    with FakeCuda() as cuda:
        engine = build.build_engine(folder, DECODE, EngineConfig(**SMALL))
        assert_steps_replay_without_waiting(cuda, engine, "decode")


def test_each_engine_captures_on_a_stream_of_its_own():
    """Freeing a graph frees the cuBLAS workspace of every graph that was captured on its stream."""
    with FakeCuda():
        graphs = [toy("prefill", mtp=0).runner._graphs._graphs.values() for _ in range(2)]
        [first], [second] = ({graph.forward.__self__.stream for graph in each} for each in graphs)
    assert None is not first is not second is not None


def test_it_catches_a_tensor_left_on_the_cpu(monkeypatch):
    make = Rope.__init__
    monkeypatch.setattr(Rope, "__init__", lambda *args: make(*args[:-1], torch.device("cpu")))
    with FakeCuda(), pytest.raises(WrongDevice, match="both the CPU and the GPU"):
        toy()


def test_it_catches_a_thread_that_stays_on_the_first_gpu(monkeypatch):
    monkeypatch.setattr(build, "use_in_this_thread", lambda _: None)
    with FakeCuda(), pytest.raises(WrongDevice, match="cuda:0"):
        toy()


def test_it_catches_an_upload_in_a_capture(monkeypatch):
    def live(self):
        return upload([True] * self.shape.tokens, bool, self.offsets.device)

    monkeypatch.setattr(Batch, "live", live)
    with FakeCuda(), pytest.raises(CaptureError, match="between the host and the device"):
        toy()
