"""The strict recorder fails where a CUDA graph would."""

import pytest
import torch

from benchmarks.gpu.strict import CaptureError, StrictRecorder, plan_strictly
from tests.engine.local import LocalEngine
from tests.seeded.oracle import assert_greedy, random_tokens
from transom.engine import build
from transom.engine.step import graph_plan
from transom.engine.step.batch import Batch
from transom.kernels.cpu.backend import CpuKernels
from transom.kernels.triton.backend import TritonKernels
from transom.wire.messages import Sampling

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has real graphs")


@pytest.mark.parametrize("make_kernels", [lambda: CpuKernels(1), TritonKernels])
def test_a_replay_repeats_the_work_and_freezes_the_python(make_kernels):
    kernels, x, out, gains = make_kernels(), torch.ones(3, 16), torch.zeros(3, 8), torch.ones(16)
    kernels.rms_norm(x, gains, 1e-5)  # loads the library
    factors = [2.0]

    def function():
        y = kernels.rms_norm(x.add(1).t().contiguous().t().contiguous(), gains, 1e-5)
        kept, _ = y.chunk(2, dim=1)
        for _ in range(3):
            y = kernels.rms_norm(y.relu().mul_(3) + y.max(dim=1, keepdim=True).values, gains, 1e-5)
        out.copy_(kernels.silu_gate(y) * factors[0] + kept)

    replay = StrictRecorder(kernels)(function)
    x.normal_(generator=torch.Generator().manual_seed(0))
    function()
    expected, factors[0] = out.clone(), 5.0
    out.zero_()
    replay()
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.repeat_interleave(x),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: x + torch.tensor([1, 2]),
    ],
)
def test_it_catches_reads_and_uploads(fault):
    x = torch.ones(2, dtype=torch.int64)
    with pytest.raises(CaptureError, match="the host"):
        StrictRecorder(CpuKernels(1))(lambda: fault(x))


def test_it_catches_a_result_that_is_left_in_scratch():
    x, kept = torch.ones(4), []
    StrictRecorder(CpuKernels(1))(lambda: kept.append(x + 1))()
    assert kept[0].isnan().all()


def test_it_catches_a_model_that_uses_what_only_the_host_knows(mimo, mimo_folder, monkeypatch):
    """Running the Python again, in place of a replay, would give the right tokens here."""
    live_tokens = [0]
    monkeypatch.setattr(Batch, "live", lambda batch: torch.arange(batch.shape.tokens) < live_tokens[0])

    def generate(record):
        monkeypatch.setattr(graph_plan, "Tape", record)
        engine = LocalEngine(mimo_folder, graphs="on")
        choose = engine.runner._graphs.choose

        def note_tokens(outlines):
            graph = choose(outlines)
            live_tokens[0] = outlines[0].tokens
            return graph

        engine.runner._graphs.choose, live_tokens[0] = note_tokens, 0
        assert_greedy(mimo, prompt, engine.generate([prompt], [Sampling(8)])[0], 8)

    prompt = random_tokens(20, seed=0)
    generate(lambda function: function)
    with pytest.raises(AssertionError, match="below the best"):
        generate(StrictRecorder(CpuKernels(1)))


@pytest.mark.long
def test_triton_launches_replay_exactly(drafter, drafter_folder, monkeypatch):
    monkeypatch.setattr(build, "plan_graphs", plan_strictly)
    engine = LocalEngine(
        drafter_folder, kernels="triton", graphs="on", drafting="always", mtp=1, max_running=2
    )
    prompts = [random_tokens(length, seed=length) for length in (2, 5)]
    for prompt, output in zip(prompts, engine.generate(prompts, [Sampling(3)] * 2), strict=True):
        assert_greedy(drafter, prompt, output, 3)
    load = engine.scheduler.load()
    assert load.replayed_steps == load.steps and load.drafted_tokens
