"""Steps of every kind that a scheduler may plan, for a device that has no values."""

import random

from transom.wire.messages import Sampling
from transom.wire.work import FED_BACK, MOST_GUESSES, NO_PAGES, Copy, Row, Scoring, Step

TOP_P = Sampling(9, temperature=1.0, top_p=0.95)
PENALISED = Sampling(9, 0.7, top_k=40, min_p=0.1, frequency_penalty=1.0, min_tokens=5, stop_token_ids=(1,))
SCORED = Sampling(9, 1.0, top_p=0.5, repetition_penalty=1.2, logit_bias=((3, 1.0),), logprobs=20)
SAMPLINGS = [Sampling(9), Sampling(9, temperature=1.0), TOP_P, PENALISED, SCORED]


def decoding(slot, drafts=0, sampling=TOP_P):
    return Row(slot, 70, [FED_BACK], NO_PAGES, NO_PAGES, 0, 0, sampling, 6, None, drafts=drafts)


def prompt(slot, count, sampling=None):
    tokens, pages = [1] * count, (0, [0])
    return Row(slot, 0, tokens, pages, pages, 0, 0, sampling, count, tokens if sampling else None)


def random_step(rng, limits, draft_layers, samples):
    rows, budget = [], round(limits.chunk_size ** rng.random()) * (rng.random() < 0.6 or not samples)
    drafts, samplings = rng.choice([0, draft_layers]), rng.sample(SAMPLINGS, rng.randint(1, 2))
    for slot in range(round(limits.max_running ** rng.random())):
        sampling = rng.choice(samplings) if samples else None
        if budget:
            budget -= (count := rng.randint(1, budget))
            rows.append(row := prompt(slot, count, rng.choice([None, sampling])))
            if limits.embedding_pages and rng.random() < 0.2:
                row.media_tokens = row.media_rows = [0]
            if samples and rng.random() < 0.2:
                row.scoring = Scoring(0, row.tokens, 5)
            elif not row.sampling and rng.random() < 0.2:
                row.depth = 1
        elif rng.random() < 0.1:  # a hand-over, or the end of a prompt
            rows.append(prompt(slot, rng.randint(1, 1 + draft_layers), sampling))
        elif samples:
            rows.append(decoding(slot, drafts, sampling))
    room = limits.chunk_size - sum(len(row.tokens) for row in rows if row.history or not row.sampling)
    for row in rows if rng.random() < 0.4 else ():
        if row.tokens == [FED_BACK] and (count := rng.randint(0, min(MOST_GUESSES, max(0, room)))):
            row.drafts, row.guesses, room = count, [1] * count, room - count
    rows.sort(key=lambda row: len(row.tokens))
    return Step(rows, drafting=bool(drafts) and any(row.sampling for row in rows))


def serve(engine, role, count, seed=0):
    """Yield each step with its result. Two are in flight, and pages move to and from host memory."""
    rng, limits, runner, last = random.Random(seed), engine.scheduler_config, engine.runner, None
    for _ in range(count + 1):
        step = random_step(rng, limits, engine.spec.draft_layers, role == "decode")
        waiting, last = last, (step, runner.launch(step))
        if limits.host_sizes.window:
            pages = [0] * rng.randint(1, 40)
            runner.host.copy(Copy(rng.choice(["full", "window"]), pages, pages, upward=rng.random() < 0.5))
        if waiting:
            yield waiting[0], waiting[1]()
