"""Drafts are as good just after a hand-over or a cache hit as later on, because prefill writes their KV."""

import pytest

from tests.seeded.drafting_mimo import DRAFTS, continuation, prompt
from tests.services.server import SMALL, Server, cached, ids

pytestmark = pytest.mark.long
EARLY, ALL = 128, 384
FLAGS = (*SMALL, "--kv-memory=64MiB", "--drafting=always")


def tokens_per_step(server, tokens, earlier=None):
    """Over the first outputs and over the later ones, and the prompt tokens that were cached."""
    url, counts, responses = server.workers("decode")[0]["url"], [], []
    for length in (0, EARLY, ALL):
        if length:
            salt = f"{length} {earlier is None}"  # so that no earlier answer gives guesses
            if earlier:
                server.complete(earlier, 1, {"cache_salt": salt})
            responses.append(server.complete(tokens, length, {"cache_salt": salt}))
            assert ids(responses[-1]) == continuation(tokens, length)
            assert responses[-1].kv_report["prefill_worker"]
        server.wait_until_idle()
        counts.append([server.metric(f"{kind}_tokens_total", url) for kind in ("accepted", "drafted")])
    before, first, both = counts
    early = [a - b for a, b in zip(first, before, strict=True)]
    later = [a - b - c for a, b, c in zip(both, first, early, strict=True)]
    rates = [1 + DRAFTS * accepted / drafted for accepted, drafted in (early, later)]
    print(f"tokens per step: {rates[0]:.2f} early, {rates[1]:.2f} later; {cached(responses[0])} cached")
    return *rates, cached(responses[0])


def test_early_drafts_are_as_good_as_later_ones(trained_folder):
    tokens = prompt(405, seed=0)
    with Server(trained_folder, *FLAGS) as server:
        for asked, earlier, hit in [(tokens, None, 0), (tokens[:402] + prompt(9, seed=1), tokens, 400)]:
            early, later, cached_tokens = tokens_per_step(server, asked, earlier)
            assert cached_tokens >= hit - 8 and later > 3
            assert early == pytest.approx(later, rel=0.05)


def test_early_drafts_are_clearly_worse_without_prefill_mtp(trained_folder):
    with Server(trained_folder, *FLAGS, "--prefill-mtp=off") as server:
        early, later, _ = tokens_per_step(server, prompt(405, seed=0))
    assert later > 3 and early < 0.6 * later
