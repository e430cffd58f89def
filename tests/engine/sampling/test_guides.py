"""Grammars and log probabilities in the engine, with drafts, graphs, preemption and resumed output."""

from dataclasses import replace

import pytest
import torch

from tests.engine.local import LocalEngine
from tests.seeded import hybrids
from tests.seeded.drafting_mimo import prompt
from tests.seeded.oracle import random_tokens
from tests.seeded.small_mimo import END_OF_TURN, VOCAB_SIZE
from transom.checkpoint.grammar import GrammarCompiler
from transom.engine.sampling.guides import Guides
from transom.wire.messages import Sampling

# The trained model repeats its prompt, so its drafts hold until it meets what these forbid.
LINES = 'start: line{3}\nline: /[^0-9]{4,20}/ "7"'
DIGITS = "start: /[0-9]{5,9}/"
ASCII = [token % 80 for token in prompt(150, seed=0)]


def guided(folder, **settings):
    engine = LocalEngine(folder, **settings)
    engine.runner.guides = Guides(GrammarCompiler(folder), VOCAB_SIZE)
    return engine


def is_whole(folder, grammar, output):
    matcher = GrammarCompiler(folder).compile(grammar)
    return output[-1] == END_OF_TURN and matcher.consume_tokens(output[:-1]) and matcher.is_accepting()


def test_a_vocabulary_far_larger_than_the_tokenizers_gives_only_its_tokens(tmp_path):
    folder, _ = hybrids.publish("qwen3", tmp_path, vocab_size=262_144)
    engine = LocalEngine(folder, max_running=2)
    engine.runner.guides = Guides(GrammarCompiler(folder), 262_144)
    sampling = Sampling(30, 1.0, seed=0, stop_token_ids=(END_OF_TURN,))
    [output] = engine.generate([ASCII[:9]], [sampling], grammar=DIGITS)
    assert is_whole(folder, DIGITS, output)


@pytest.mark.parametrize("graphs", ["off", "on"])
def test_drafts_change_neither_a_guided_output_nor_its_scores(trained_folder, graphs):
    plain, drafting = guided(trained_folder, mtp=0), guided(trained_folder, drafting="always", graphs=graphs)
    prompts = [ASCII[start:] for start in range(6)]
    samplings = [Sampling(300, t % 2, seed=t, stop_token_ids=(END_OF_TURN,), logprobs=t) for t in range(6)]
    for grammar in (LINES, DIGITS):
        outputs = plain.generate(prompts, samplings, grammar=grammar)
        assert drafting.generate(prompts, samplings, grammar=grammar) == outputs
        assert all(is_whole(trained_folder, grammar, output) for output in outputs)
    load = drafting.scheduler.load()
    assert 0.2 < load.accepted_tokens / load.drafted_tokens < 0.95
    ours, theirs = (
        [s for update in sorted(e.updates, key=lambda u: u.ticket) for s in update.scores]
        for e in (drafting, plain)
    )
    assert [len(score.top) for score in ours] == [len(score.top) for score in theirs]
    assert [score.logprob for score in ours] == pytest.approx([score.logprob for score in theirs], abs=1e-3)
    assert drafting.generate(prompts[:1]) == plain.generate(prompts[:1])  # its slot's grammar is gone


def test_a_grammar_goes_on_from_an_earlier_attempts_output(trained_folder):
    engine, sampling = guided(trained_folder), Sampling(300, 1.0, seed=1, stop_token_ids=(END_OF_TURN,))
    [whole] = engine.generate([ASCII], [sampling], grammar=LINES)
    for done in (1, 9, len(whole) - 1):
        [rest] = engine.generate([ASCII + whole[:done]], [sampling], grammar=LINES, generated=done)
        assert rest == whole[done:]


def test_an_output_that_its_grammar_cannot_follow_fails(mimo_folder):
    with pytest.raises(AssertionError, match="cannot follow its schema"):
        guided(mimo_folder).generate([[1, 2]], [Sampling(30)], grammar=DIGITS)  # it has no end token


@pytest.mark.parametrize("memory", ["8MiB", "900KiB"], ids=["roomy", "preempted"])
def test_scores_are_those_of_transformers_whatever_is_cached(mimo, mimo_folder, memory):
    engine = LocalEngine(mimo_folder, kv_memory=memory, max_running=4)
    prompts = [random_tokens(length, seed=length) for length in (1, 49, 130, 131)]
    sampling = Sampling(60, 1.5, repetition_penalty=2, logit_bias=((7, 3.0),))
    engine.generate(prompts, [sampling] * 4)
    engine.updates.clear()
    outputs = engine.generate(prompts, [replace(sampling, logprobs=3)] * 4, prompt_logprobs=3)
    assert bool(engine.scheduler.load().preemptions) == (memory != "8MiB")
    for number, (tokens, output) in enumerate(zip(prompts, outputs, strict=True), 4):
        own = [update for update in engine.updates if update.ticket.request == str(number)]
        scores = [score for update in own for score in (*update.prompt_scores, *update.scores)]
        with torch.inference_mode():
            expected = mimo(torch.tensor([tokens + output])).logits[0, :-1].log_softmax(-1)
        for line, token, score in zip(expected, (tokens + output)[1:], scores, strict=True):
            assert score.logprob == pytest.approx(line[token].item(), abs=1e-3)
            assert (line > line[token] + 1e-3).sum() < score.rank <= (line > line[token] - 1e-3).sum()
            assert [value for _, value in score.top] == pytest.approx(line.topk(3).values.tolist(), abs=1e-3)
