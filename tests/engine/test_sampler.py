from dataclasses import replace

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from transom.engine.sampler import Sampler
from transom.kernels.reference import Kernels
from transom.scheduler.step import Row
from transom.wire.messages import Sampling

VOCAB = 23
LOGITS = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)) * 1.5
DRAWS = 20_000


def row(sampling, position=0, history=None, prompt_length=1):
    return Row(0, position, [0], (0, []), (0, []), 0, 0, sampling, prompt_length, history)


def sample(sampler, device, rows):
    positions = torch.tensor([r.start for r in rows], device=device)
    return sampler(LOGITS.repeat(len(rows), 1).to(device), rows, positions).cpu()[:, 0]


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
def test_draws_follow_the_distribution_that_transformers_defines(device, options, warpers, varied):
    scores = LOGITS[None]
    for warper in [TemperatureLogitsWarper(1.4), *warpers]:
        scores = warper(None, scores)
    expected = scores[0].softmax(dim=-1)

    sampling = Sampling(1, temperature=1.4, **options)
    rows = [row(replace(sampling, seed=i)) if varied == "seed" else row(sampling, i) for i in range(DRAWS)]
    seen = sample(Sampler(Kernels(), 1, VOCAB, device), device, rows).bincount(minlength=VOCAB) / DRAWS
    assert ((seen - expected).abs() <= 4.5 * (expected * (1 - expected) / DRAWS).sqrt()).all()


def test_penalties_count_the_prompt_and_every_sampled_token(device):
    sampling = Sampling(40, repetition_penalty=1.7, presence_penalty=0.3, frequency_penalty=0.2)
    sampler, prompt, output = Sampler(Kernels(), 1, VOCAB, device), LOGITS.topk(2).indices.tolist(), [5, 5]
    for step in range(30):
        counts = torch.tensor(output).bincount(minlength=VOCAB)
        scores = RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([prompt + output]), LOGITS[None].clone())[
            0
        ]
        history = prompt + output if step == 0 else None
        output += sample(sampler, device, [row(sampling, step, history, len(prompt))]).tolist()
        assert output[-1] == (scores - 0.2 * counts - 0.3 * (counts > 0)).argmax()


def test_stop_tokens_wait_for_min_tokens(device):
    best, second = LOGITS.topk(2).indices.tolist()
    sampling = Sampling(9, min_tokens=2, stop_token_ids=(best,))
    tokens = sample(
        Sampler(Kernels(), 1, VOCAB, device), device, [row(sampling, position) for position in range(4)]
    )
    assert tokens.tolist() == [second, second, best, best]
