from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from transom.engine.sampling.sampler import Sampler
from transom.engine.sampling.scores import OutputScores
from transom.kernels.reference import Kernels
from transom.kernels.select import select_kernels
from transom.kernels.triton.backend import TritonKernels
from transom.wire.messages import Sampling
from transom.wire.work import Row

VOCAB = 23
LOGITS = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)) * 1.5
DRAWS = 20_000


@pytest.fixture(params=["reference", "served"])
def kernels(request, device):
    return Kernels() if request.param == "reference" else select_kernels("auto", device, torch.float32, 1)


def row(sampling, position=0, history=None, prompt_length=1):
    return Row(0, position, [0], (0, []), (0, []), 0, 0, sampling, prompt_length, history)


def sample(sampler, device, rows, logits=LOGITS):
    positions = torch.tensor([r.start for r in rows], device=device)
    return sampler(logits.repeat(len(rows), 1).to(device), rows, positions).cpu()[:, 0]


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_k": 1000, "top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"top_k": 6, "top_p": 0.8}, [TopKLogitsWarper(6), TopPLogitsWarper(0.8)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"top_p": 0.0}, [TopKLogitsWarper(1)]),
    ],
)
def test_draws_follow_the_distribution_that_transformers_defines(kernels, device, options, warpers, varied):
    scores = LOGITS[None]
    for warper in [TemperatureLogitsWarper(1.4), *warpers]:
        scores = warper(None, scores)
    expected = scores[0].softmax(dim=-1)

    sampling = Sampling(1, temperature=1.4, **options)
    rows = [row(replace(sampling, seed=i)) if varied == "seed" else row(sampling, i) for i in range(DRAWS)]
    seen = sample(Sampler(kernels, 1, VOCAB, device), device, rows).bincount(minlength=VOCAB) / DRAWS
    assert ((seen - expected).abs() <= 4.5 * (expected * (1 - expected) / DRAWS).sqrt()).all()


def test_penalties_count_the_prompt_and_every_sampled_token(kernels, device):
    sampling = Sampling(40, repetition_penalty=1.7, presence_penalty=0.3, frequency_penalty=0.2)
    sampler, prompt, output = Sampler(kernels, 1, VOCAB, device), LOGITS.topk(2).indices.tolist(), [5, 5]
    for step in range(30):
        counts = torch.tensor(output).bincount(minlength=VOCAB)
        scores = RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([prompt + output]), LOGITS[None].clone())[
            0
        ]
        history = prompt + output if step == 0 else None
        output += sample(sampler, device, [row(sampling, step, history, len(prompt))]).tolist()
        assert output[-1] == (scores - 0.2 * counts - 0.3 * (counts > 0)).argmax()


def test_stop_tokens_wait_for_min_tokens(kernels, device):
    best, second = LOGITS.topk(2).indices.tolist()
    sampling = Sampling(9, min_tokens=2, stop_token_ids=(best,))
    tokens = sample(
        Sampler(kernels, 1, VOCAB, device), device, [row(sampling, position) for position in range(4)]
    )
    assert tokens.tolist() == [second, second, best, best]


@pytest.mark.parametrize(
    ("options", "kept"),
    [({"top_k": 3}, 4), ({"top_p": 0.5}, 4), ({"top_p": 0.0}, 1), ({"top_k": 2, "top_p": 0.45}, 4)],
)
def test_a_filter_keeps_all_of_equal_logits_or_none(kernels, device, options, kept):
    """The last case needs top-p to count all that top-k keeps, so that 4 of 10 is not enough."""
    logits = torch.tensor([4.0, 2, 2, 2, 1] + [0] * (VOCAB - 5)).log()
    rows = [row(Sampling(1, temperature=1.0, seed=seed, **options)) for seed in range(200)]
    assert sample(Sampler(kernels, 1, VOCAB, device), device, rows, logits).unique().tolist() == [
        *range(kept)
    ]


def busy_step(count, vocab_size, device, logprobs):
    """Rows with every option, and with drafts of which some are right."""
    filters = {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "min_p": 0.01}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.1, "frequency_penalty": 0.3}
    others = {"min_tokens": 3, "stop_token_ids": (1,), "logit_bias": ((2, 3.0),), "logprobs": logprobs}
    sampling = Sampling(9, **filters, **penalties, **others)
    rows = [
        replace(row(replace(sampling, seed=slot), history=[slot % 5, 3]), slot=slot, drafts=3 - slot % 4)
        for slot in range(count)
    ]
    lines = sum(1 + r.drafts for r in rows)
    masks = {
        line: np.full(-(-vocab_size // 8), 0xFF ^ 1 << line % 8, np.uint8) for line in range(0, lines, 3)
    }
    return rows, torch.arange(lines, device=device) % 7, torch.full((count, 3), 2, device=device), masks


def test_scores_are_the_model_s_own_and_change_no_token_in_a_large_step(kernels, device):
    plain, *arguments = busy_step(150, VOCAB, device, None)
    rows = busy_step(150, VOCAB, device, 2)[0]
    original = torch.randn(len(arguments[0]), VOCAB, generator=torch.Generator().manual_seed(0))
    sampler, logits = Sampler(kernels, 150, VOCAB, device), original.to(device, copy=True)
    expected = sampler(logits.clone(), plain, *arguments)
    scores, sampled = OutputScores(rows, logits), sampler(logits, rows, *arguments)
    assert torch.equal(sampled, expected) and (sampled[:, 1:] >= 0).any()
    found, lines = scores.of(sampled)(), original.log_softmax(-1).split([1 + r.drafts for r in rows])
    for slot, tokens in enumerate(sampled.tolist()):
        for token, score, line in zip([t for t in tokens if t >= 0], found[slot], lines[slot], strict=False):
            assert score.logprob == pytest.approx(line[token].item(), abs=1e-5)
            assert score.rank == 1 + (line > line[token]).sum()
            assert [other for other, _ in score.top] == line.topk(2).indices.tolist()


@pytest.mark.parametrize("logprobs", [None, 20])
def test_a_full_step_s_scratch_is_bounded(monkeypatch, logprobs):
    class Largest(TorchDispatchMode):
        bytes = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and function._schema.returns[0].alias_info is None:
                self.bytes = max(self.bytes, result.nbytes)
            return result

    meta, size, kernels, launched = torch.device("meta"), 152_576, TritonKernels(), []
    kernels.launch = lambda kernel, *_, **__: launched.append(kernel)
    monkeypatch.setattr("transom.engine.sampling.scores.download", lambda _: list)
    rows, positions, drafts, masks = busy_step(400, size, meta, logprobs)
    sampler, logits = Sampler(kernels, 400, size, meta), torch.empty(len(positions), size, device=meta)
    with Largest() as largest:
        sampled = sampler(logits, rows, positions, drafts, masks)
        if logprobs:
            OutputScores(rows, logits).of(sampled)
    assert largest.bytes == (256 * size * 4 if logprobs else len(masks) * size // 8)
    assert len(launched) == (14 if logprobs else 2)
