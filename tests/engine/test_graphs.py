"""Steps over fixed, padded buffers: CUDA graphs on a GPU, and tapes on a CPU."""

from unittest.mock import patch

import pytest
import torch

from tests.engine.local import LocalEngine
from tests.oracle import assert_greedy, random_tokens
from transom.engine import build, runner
from transom.engine.graphs import Graphs
from transom.kernels.cpu.backend import CpuKernels
from transom.kernels.cpu.tape import Tape
from transom.kernels.triton import router
from transom.kernels.triton.backend import TritonKernels
from transom.kernels.triton.tuning import Card
from transom.models.layers import Decoder
from transom.scheduler.step import FED_BACK, Row, Step
from transom.wire.messages import Sampling


@pytest.mark.parametrize("mtp", [0, 3])
def test_output_is_exact_as_the_batch_passes_through_the_buckets(drafter, drafter_folder, mtp):
    engine = LocalEngine(drafter_folder, graphs="on", mtp=mtp, max_running=11, kv_memory="16MiB")
    prompts, lengths = [random_tokens(3 + 4 * seed, seed) for seed in range(11)], range(9, 42, 3)
    shapes, choose = set(), Graphs.choose

    def spy(self, outlines):
        graph = choose(self, outlines)
        shapes.update([graph.batch.shape] if graph else [])
        return graph

    with patch.object(Graphs, "choose", spy):
        outputs = engine.generate(prompts, [Sampling(length) for length in lengths])
    for tokens, output, length in zip(prompts, outputs, lengths, strict=True):
        assert_greedy(drafter, tokens, output, length)
    assert {shape.rows for shape in shapes} == {1, 2, 4, 8, 11}
    assert {shape.decode_query_len for shape in shapes} == {1, 1 + mtp}


def test_a_cpu_runs_the_layers_python_once_for_each_size_of_step(drafter, drafter_folder):
    engine = LocalEngine(drafter_folder, device="cpu", mtp=0, max_running=3, kv_memory="16MiB")
    prompts, lengths = [random_tokens(5, seed) for seed in range(3)], [20, 40, 60]
    with patch.object(Decoder, "__call__", autospec=True, side_effect=Decoder.__call__) as forward:
        outputs = engine.generate(prompts, [Sampling(length) for length in lengths])
    for tokens, output, length in zip(prompts, outputs, lengths, strict=True):
        assert_greedy(drafter, tokens, output, length)
    assert [len(call.args[1].tokens) for call in forward.call_args_list] == [15, 3, 2, 1]


@pytest.mark.parametrize("reads_values", [False, True])
def test_a_tape_gives_what_its_function_would(reads_values):
    kernels, x, out, runs = CpuKernels(1), torch.zeros(3, 8), torch.zeros(3, 4), []
    weight = torch.ones(8)
    kernels.rms_norm(x, weight, 1e-5)  # loads the library

    def function():
        runs.append(1)
        y = kernels.rms_norm(x * (x.sum().item() if reads_values else 2), weight, 1e-5)
        kept = y[:, :4]
        for _ in range(3):  # a view keeps its buffer from being used again
            y = kernels.rms_norm(y.add(1).relu_(), weight, 1e-5)
        y[0] = x[1]
        torch.add(kernels.silu_gate(y), kept, out=out)

    tape = Tape(function)
    for seed in range(4):
        x.normal_(generator=torch.Generator().manual_seed(seed))
        tape()
        taped = out.clone()
        function()
        assert torch.equal(taped, out)
    assert len(runs) == (8 if reads_values else 5)


@pytest.mark.parametrize("graphs", ["off", "on"])
def test_launching_a_step_never_reads_from_the_device(drafter_folder, monkeypatch, graphs):
    """Meta tensors have no values, so any read, and any shape that depends on one, raises."""
    kernels = TritonKernels(Card(90, 132))
    monkeypatch.setattr(kernels, "launch", lambda *arguments, **options: None)
    monkeypatch.setattr(build, "choose_device", lambda *_: torch.device("meta"))
    monkeypatch.setattr(build, "select_kernels", lambda *_: kernels)
    monkeypatch.setitem(build.DEFAULT_CHUNK_SIZES, "meta", 48)
    monkeypatch.setattr(router, "bfloat16_terms", torch.Tensor.bfloat16)  # it reads weights, at loading
    downloads = []
    monkeypatch.setattr(runner, "download", lambda tensor: downloads.append(tensor.shape))
    engine = LocalEngine(drafter_folder, graphs=graphs, max_running=2)

    options = {"top_p": 0.9, "frequency_penalty": 1.0, "min_tokens": 5, "stop_token_ids": (1,)}
    sampling, pages = Sampling(9, temperature=1.0, **options), (0, [0, 1])
    first = Row(0, 0, [1] * 6, pages, pages, 0, 0, sampling, 6, [1] * 6)
    chunk = Row(1, 0, [1] * 9, pages, pages, 0, 0, None, 12, None, lookahead=[1, 1, 1])
    verify = Row(0, 6, [FED_BACK], pages, pages, 0, 0, sampling, 6, None, drafts=3)
    for rows in ([first, chunk], [verify]):
        engine.runner.launch(Step(rows, drafting=True))
    assert downloads == [(1, 1), (1, 4)]
