"""MTP: drafts follow the published formulas, and never change the output."""

import pytest
import torch

from tests.engine.local import LocalEngine
from tests.seeded import drafting_mimo
from tests.seeded.drafting_mimo import DRAFTS, continuation, prompt
from tests.seeded.oracle import assert_greedy, random_tokens
from transom.errors import SetupError
from transom.models.pieces import Head
from transom.wire.messages import Sampling

UNPADDED = {"drafting": "always", "max_running": 1}  # padding rows would add lines of logits


class HeadLog:
    """Keeps lines of logits by operations on fixed buffers, so that replayed steps keep theirs too."""

    def __init__(self):
        self.lines = self.count = None

    def add(self, logits):
        if self.lines is None:
            self.lines, self.count = logits.new_zeros(4000, logits.shape[1]), logits.new_zeros(1).long()
        places = self.count + torch.arange(len(logits), device=logits.device)
        self.lines[places] = logits
        self.count.add_(len(logits))
        return logits

    def __len__(self):
        return 0 if self.count is None else int(self.count)


@pytest.fixture
def log(monkeypatch):
    log, head = HeadLog(), Head.__call__
    monkeypatch.setattr(Head, "__call__", lambda self, x: log.add(head(self, x)))
    return log


def assert_drafts_follow_the_formulas(engine, log, model, tokens, length, *, before_norm=False):
    """At every step of one greedy request, whatever was accepted or rejected before it."""
    engine.generate([tokens], [Sampling(length)], salt="first")  # a CPU records each shape at its first use
    before = len(log)
    [output] = engine.generate([tokens], [Sampling(length)])
    lines = log.lines[before : len(log)].cpu()
    known = verified = 0
    while known < length - 2 * DRAFTS:
        scored, guessed, lines = lines.tensor_split([1 + verified, 1 + verified + DRAFTS])
        if not verified:
            drafts = []
        known += 1
        for line, draft in zip(scored, drafts, strict=False):
            if line.argmax() != draft:
                break
            known += 1
        expected = drafting_mimo.next_draft_logits(model, tokens + output[: known - 1], before_norm)
        torch.testing.assert_close(guessed, expected, atol=2e-4, rtol=2e-4)
        drafts, verified = guessed.argmax(dim=-1).tolist(), DRAFTS


@pytest.mark.parametrize(
    ("length", "page_size", "chunk_size"), [(1, 4, 7), (3, 4, 2), (22, 4, 7), (41, 8, 8)]
)
def test_rejected_drafts_leave_no_trace_in_later_ones(
    log, drafter, drafter_folder, length, page_size, chunk_size
):
    engine = LocalEngine(drafter_folder, page_size=page_size, chunk_size=chunk_size, **UNPADDED)
    assert_drafts_follow_the_formulas(engine, log, drafter, random_tokens(length, seed=length), 14)


@pytest.mark.parametrize("graphs", ["off", "on"])
def test_drafts_follow_the_formulas_when_some_are_accepted(log, tmp_path, graphs):
    model = drafting_mimo.train(steps=24)
    engine = LocalEngine(drafting_mimo.save(model, tmp_path), graphs=graphs, **UNPADDED)
    assert_drafts_follow_the_formulas(engine, log, model, prompt(150, seed=0), 40)
    load = engine.scheduler.load()
    assert 0.1 < load.accepted_tokens / load.drafted_tokens < 0.9


def test_drafts_after_a_cache_hit_and_after_a_rebuilt_window_are_the_same(log, drafter, drafter_folder):
    engine, tokens = LocalEngine(drafter_folder, **UNPADDED), random_tokens(204, seed=0)
    expected = drafting_mimo.next_draft_logits(drafter, tokens)
    for lose_windows in (False, False, True):
        if lose_windows:
            engine.evict("device", "window")
        engine.generate([tokens], [Sampling(1)])
        torch.testing.assert_close(log.lines[: len(log)][-DRAFTS:].cpu(), expected, atol=2e-4, rtol=2e-4)
    assert [(hit.device_tokens, hit.rebuilt_tokens) for hit in engine.hits] == [(0, 0), (200, 0), (136, 64)]


@pytest.mark.parametrize("length", range(60, 68))
def test_drafts_cost_a_conversation_at_most_a_page_of_its_hit(drafter_folder, length):
    tokens, hits = random_tokens(length, seed=0), []
    for mtp in (0, DRAFTS):
        engine = LocalEngine(drafter_folder, mtp=mtp)
        [answer] = engine.generate([tokens], [Sampling(9)])
        engine.generate([[*tokens, *answer, 1]], [Sampling(1)])
        hits.append(engine.hits[-1].device_tokens)
    assert hits[0] - 8 <= hits[1] <= hits[0] > length


def test_the_state_before_the_final_norm_is_a_setting(log, drafter, drafter_folder):
    engine = LocalEngine(drafter_folder, mtp_state="raw", **UNPADDED)
    assert_drafts_follow_the_formulas(engine, log, drafter, random_tokens(30, seed=0), 8, before_norm=True)


@pytest.mark.parametrize("mtp", [1, 2, 3])
def test_greedy_output_is_exact_under_preemption(drafter, drafter_folder, mtp):
    engine = LocalEngine(drafter_folder, mtp=mtp, kv_memory="2300KiB", window_memory="2MiB")
    prompts = [random_tokens(1 + 5 * seed, seed) for seed in range(8)]
    for tokens, output in zip(prompts, engine.generate(prompts), strict=True):
        assert_greedy(drafter, tokens, output)
    assert engine.scheduler.load().preemptions > 0


def test_seeded_output_is_the_same_with_and_without_drafts(trained_folder):
    prompts = [prompt(101 + 7 * seed, seed) for seed in range(8)]
    stops = [tuple(continuation(tokens, 30)[place] for place in (5, 29)) for tokens in prompts]
    samplings = [
        Sampling(61),
        Sampling(62, temperature=1.0, seed=1),
        Sampling(63, temperature=2.5, seed=2),
        Sampling(64, temperature=2.5, top_k=5, top_p=0.9, min_p=0.01, seed=3),
        Sampling(
            64, temperature=1.0, seed=4, presence_penalty=2.0, frequency_penalty=2.0, repetition_penalty=2.0
        ),
        Sampling(64, frequency_penalty=30.0),
        Sampling(64, stop_token_ids=stops[6]),
        Sampling(64, stop_token_ids=stops[7], min_tokens=6),
    ]
    prompts[5][-100:-90] = [7] * 10  # so that drafts repeat a token within one step
    expected = LocalEngine(trained_folder, mtp=0).generate(prompts, samplings)
    for settings in ({"drafting": "always"}, {"drafting": "auto", "graphs": "on"}, {"drafting": "never"}):
        engine = LocalEngine(trained_folder, **settings)
        assert engine.generate(prompts, samplings) == expected
        load = engine.scheduler.load()
        assert (load.accepted_tokens > 150) == (settings["drafting"] != "never")
    assert [len(output) for output in expected[-2:]] == [6, 30]


def test_a_pause_in_drafting_does_not_spoil_the_drafts_after_it(trained_folder):
    engine, tokens = LocalEngine(trained_folder, drafting="never"), prompt(120, seed=0)
    [output] = engine.generate([tokens], [Sampling(150)])
    engine.scheduler._drafts.policy._mode = "always"
    engine.generate([tokens + output], [Sampling(80)])
    load = engine.scheduler.load()
    assert engine.hits[-1].device_tokens == 264 and load.accepted_tokens > 0.8 * load.drafted_tokens > 0


def test_more_draft_layers_than_the_checkpoint_has_are_refused(mimo_folder):
    with pytest.raises(SetupError, match="--mtp 2 is more than the checkpoint's 0 MTP layers"):
        LocalEngine(mimo_folder, mtp=2)
