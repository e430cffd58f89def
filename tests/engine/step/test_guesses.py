"""Drafts that are copied from repeated text never change the output, and never cross salts."""

from dataclasses import replace

import pytest

from tests.engine.local import LocalEngine
from tests.engine.sampling.test_guides import ASCII, LINES, guided
from tests.seeded.oracle import random_tokens
from tests.seeded.small_mimo import END_OF_TURN
from transom.wire.messages import Sampling

SAMPLINGS = [
    Sampling(41),
    Sampling(42, 1.0, seed=1, logprobs=2),
    Sampling(43, 2.5, top_k=5, top_p=0.9, min_p=0.01, seed=3),
    Sampling(44, 1.0, seed=4, presence_penalty=2.0, frequency_penalty=2.0, repetition_penalty=2.0),
    Sampling(45, 1.0, seed=5, logit_bias=((7, 4.0),), stop_token_ids=(7,), min_tokens=20),
]


def counts(engine):
    load = engine.scheduler.load()
    return load.accepted_tokens, load.drafted_tokens


def scores(engine):
    return [score.logprob for update in engine.updates for score in update.scores]


@pytest.mark.parametrize(("mtp", "graphs"), [(0, "off"), (0, "auto"), (3, "auto"), (3, "on")])
def test_answers_that_follow_earlier_ones_in_part_are_the_same_with_guesses(drafter_folder, mtp, graphs):
    plain = LocalEngine(drafter_folder, mtp=0, drafting="never", page_size=16)
    guessing = LocalEngine(drafter_folder, mtp=mtp, drafting="always", page_size=16, graphs=graphs)
    prompts = [random_tokens(3 + 9 * seed, seed) for seed in range(len(SAMPLINGS))]
    warmer = [replace(each, temperature=1.05 * each.temperature) for each in SAMPLINGS]
    for samplings in (SAMPLINGS, SAMPLINGS, warmer):
        assert guessing.generate(prompts, samplings) == plain.generate(prompts, samplings)
    assert scores(guessing) == pytest.approx(scores(plain), abs=1e-3)
    accepted, drafted = counts(guessing)
    assert 130 < accepted < drafted and counts(plain) == (0, 0)


def test_guesses_keep_to_a_grammar(trained_folder):
    plain, guessing = (guided(trained_folder, mtp=0, drafting=way) for way in ("never", "always"))
    prompts = [ASCII[start:] for start in range(4)]
    samplings = [Sampling(300, t % 2, seed=t, stop_token_ids=(END_OF_TURN,)) for t in range(4)]
    assert guessing.generate(prompts, samplings, grammar=LINES) == plain.generate(
        prompts, samplings, grammar=LINES
    )
    accepted, drafted = counts(guessing)
    assert 10 < accepted < drafted


def test_an_earlier_answer_helps_only_requests_with_its_salt(mimo_folder):
    engine, accepted = LocalEngine(mimo_folder, drafting="always", page_size=64), []
    for salt in ("ours", "theirs", "", "ours"):
        before, _ = counts(engine)
        engine.generate([[1, 2, 3]], [Sampling(50, temperature=100.0)], salt=salt)
        accepted.append(counts(engine)[0] - before)
    assert accepted[:3] == [0, 0, 0] and accepted[3] > 35
