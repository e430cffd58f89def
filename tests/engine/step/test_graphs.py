"""Steps over fixed, padded buffers: CUDA graphs on a GPU, and recordings on a CPU."""

import random
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu.strict import StrictRecorder
from tests.engine.local import LocalEngine
from tests.seeded.families import FAMILIES
from tests.seeded.oracle import assert_greedy, random_tokens
from tests.seeded.small_mimo import randomise
from transom.engine.step import graph_plan
from transom.engine.step.batch import Shape
from transom.engine.step.graphs import Graphs
from transom.kernels.cpu.backend import CpuKernels
from transom.kernels.cpu.tape import Tape
from transom.models.layers import Decoder
from transom.settings.engine import EngineConfig
from transom.settings.limits import SchedulerConfig
from transom.wire.messages import Sampling
from transom.wire.work import MOST_GUESSES, Outline


@pytest.fixture(params=["tape", "strict"])
def recorder(request, monkeypatch):
    """On a GPU, both are CUDA graphs."""
    if request.param == "strict":
        monkeypatch.setattr(graph_plan, "Tape", StrictRecorder(CpuKernels(1)))


@pytest.mark.parametrize("mtp", [0, 1, 3])
def test_output_is_exact_as_steps_pass_through_the_shapes(drafter, drafter_folder, mtp, recorder):
    engine = LocalEngine(drafter_folder, graphs="on", mtp=mtp, max_running=11, kv_memory="16MiB")
    prompts = [random_tokens(1 + 7 * seed % 45, seed) for seed in range(16)]
    lengths, shapes, choose = range(9, 41, 2), set(), Graphs.choose

    def spy(self, outlines):
        graph = choose(self, outlines)
        shapes.add(graph.batch.shape)
        return graph

    with patch.object(Graphs, "choose", spy):
        outputs = engine.generate(prompts, [Sampling(length) for length in lengths])
    for tokens, output, length in zip(prompts, outputs, lengths, strict=True):
        assert_greedy(drafter, tokens, output, length)
    decoding = {shape for shape in shapes if not shape.prompt_rows}
    assert {shape.rows for shape in decoding} >= {1, 2, 4, 8, 11} and shapes - decoding
    load = engine.scheduler.load()
    assert load.replayed_steps == load.steps


@pytest.mark.parametrize("graphs", ["on", "off"])
def test_a_batch_whose_logits_come_in_pieces_gives_the_same_tokens_and_scores(
    drafter_folder, monkeypatch, graphs
):
    prompts = [random_tokens(1 + 5 * seed % 23, seed) for seed in range(11)]
    samplings = [
        Sampling(6 + seed, 0.7 * (seed % 2), seed=seed, frequency_penalty=0.5, logprobs=seed % 3 or None)
        for seed in range(11)
    ]

    def run():
        engine = LocalEngine(drafter_folder, graphs=graphs, drafting="always", kv_memory="16MiB")
        outputs, load = engine.generate(prompts, samplings), engine.scheduler.load()
        assert load.replayed_steps == load.steps * (graphs == "on")
        scores = [score.logprob for update in engine.updates for score in update.scores]
        return outputs, load.accepted_tokens, scores

    *whole, scores = run()
    for module in ("runner", "step.drafter", "step.graph_plan"):
        monkeypatch.setattr(f"transom.engine.{module}.USUAL_ROWS", 4)
    assert run() == (*whole, pytest.approx(scores, abs=1e-4)) and whole[1] and scores


def test_a_load_from_host_memory_makes_no_step_eager(mimo, mimo_folder, recorder):
    engine = LocalEngine(mimo_folder, graphs="on", host_kv_memory="16MiB")
    prompts = [random_tokens(length, seed=length) for length in (9, 200)]
    engine.generate(prompts[1:], [Sampling(1)])
    for pool in ("full", "window"):
        engine.evict("device", pool)
    for prompt, output in zip(prompts, engine.generate(prompts, [Sampling(8)] * 2), strict=True):
        assert_greedy(mimo, prompt, output, 8)
    load = engine.scheduler.load()
    assert max(hit.host_tokens for hit in engine.hits) == 192 and load.replayed_steps == load.steps


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize(
    ("slots", "chunk", "drafts"), [(256, 8192, 3), (4096, 8192, 3), (2560, 100, 0), (1, 1, 1)]
)
def test_every_step_that_can_be_planned_has_a_shape_with_bounded_padding(slots, chunk, drafts, samples):
    limits, rng = SchedulerConfig("", 1, 1 << 20, slots, chunk, embedding_pages=1), random.Random(0)
    config, cpu = EngineConfig(graphs="on"), torch.device("cpu")
    shapes = graph_plan.plan_graphs(CpuKernels(1), cpu, config, limits, drafts, samples=samples).shapes
    for _ in range(500):
        rows = round(slots ** rng.random())
        cuts = sorted(rng.choices(range(round(chunk ** rng.random()) + 1), k=rng.randint(1, rows)))
        counts = [max(1, stop - start) for start, stop in zip([0, *cuts], cuts, strict=False)]
        counts += [rng.randint(1, 1 + drafts) for _ in range(rows - len(counts))]
        if samples and sum(counts) <= chunk - MOST_GUESSES and counts[-1] == 1:
            counts[-1] += MOST_GUESSES
        outline = Outline(sum(counts), rows, sorted(c for c in counts if c > 1), rng.random() < 0.1)
        shape = next(shape for shape in shapes if shape.holds(outline))
        prompts = sum(count > 1 + drafts for count in counts) if samples else rows
        assert shape.tokens <= max(128, 1.34 * outline.tokens, 40 * prompts)
        assert shape.rows <= 256 or rows > 256 or prompts > shape.tokens // 64


@pytest.mark.parametrize("samples", [False, True])
def test_images_over_the_chunk_or_as_short_as_a_decoding_row_have_places_among_the_prompts(samples):
    limits = SchedulerConfig("", 1, 1 << 20, 8, 512, embedding_pages=1, longest_image=1120)
    config, cpu = EngineConfig(graphs="on"), torch.device("cpu")
    shapes = graph_plan.plan_graphs(CpuKernels(1), cpu, config, limits, 0, samples=samples).shapes
    for outline in (Outline(7 + 1120, 8, [], True, image_rows=1), Outline(16, 8, [], True, image_rows=8)):
        for shape in (next(shape for shape in shapes if shape.holds(outline)), Shape.of(outline, [1])):
            assert shape.prompt_rows >= outline.image_rows


def test_a_cpu_runs_the_layers_python_once_for_each_size_of_step(drafter, drafter_folder):
    engine = LocalEngine(drafter_folder, device="cpu", mtp=0, max_running=3, kv_memory="16MiB")
    prompts, lengths = [random_tokens(5, seed) for seed in range(3)], [20, 40, 60]
    with patch.object(Decoder, "__call__", autospec=True, side_effect=Decoder.__call__) as forward:
        outputs = engine.generate(prompts, [Sampling(length) for length in lengths])
    for tokens, output, length in zip(prompts, outputs, lengths, strict=True):
        assert_greedy(drafter, tokens, output, length)
    assert [len(call.args[1].tokens) for call in forward.call_args_list] == [15, 3, 2, 1]


def test_a_tape_gives_what_its_function_would():
    kernels, x, out, runs = CpuKernels(1), torch.zeros(3, 8), torch.zeros(3, 4), []
    weight = torch.ones(8)
    kernels.rms_norm(x, weight, 1e-5)  # loads the library

    def function():
        runs.append(1)
        y = kernels.rms_norm(x * 2, weight, 1e-5)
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
    assert len(runs) == 5


def test_a_tape_refuses_a_function_that_reads_values():
    with pytest.raises(RuntimeError, match="item reads values"):
        Tape(lambda: torch.ones(1).item())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("config", FAMILIES, ids=lambda config: config.model_type)
def test_every_family_replays_as_it_runs_eagerly(config, dtype, tmp_path, recorder):
    randomise(AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    prompts, samplings = [random_tokens(length, length, 64) for length in (3, 20)], [Sampling(9)] * 2
    replayed, eager = (
        LocalEngine(tmp_path, device="cpu", graphs=way, dtype=dtype, drafting="always")
        for way in ("on", "off")
    )
    first = eager.generate(prompts, samplings)
    assert replayed.generate(prompts, samplings) == first
    assert replayed.scheduler.load().replayed_steps == eager.scheduler.load().steps
    assert eager.generate(prompts, samplings) == first  # now with guesses
    assert eager.scheduler.load().accepted_tokens
