import random

import pytest

from transom.kv.index import FleetIndex
from transom.kv.match import Match

KEYS = [bytes([page]) for page in range(8)]


@pytest.mark.parametrize("seed", range(5))
def test_the_index_agrees_with_each_domains_own_pages_as_domains_come_and_go(seed):
    rng, index, truth = random.Random(seed), FleetIndex(), {}
    for _ in range(1500):
        if len(truth) < 2 or rng.random() < 0.05:
            truth[index.join()] = {"full": set(), "window": set()}
        bit, pool = rng.choice(list(truth)), rng.choice(["full", "window"])
        if (draw := rng.random()) < 0.04:
            index.leave(bit)
            del truth[bit]
        elif draw < 0.6:
            index.add(bit, pool, keys := rng.sample(KEYS, 4))
            truth[bit][pool].update(keys)
        else:
            index.remove(bit, pool, keys := rng.sample(KEYS, 1))
            truth[bit][pool].difference_update(keys)
        matches = index.match(KEYS, 2)
        for bit, held in truth.items():
            full = max(n for n in range(9) if held["full"].issuperset(KEYS[:n]))
            usable = max(n for n in range(full + 1) if held["window"].issuperset(KEYS[max(0, n - 2) : n]))
            assert matches[bit] == Match(full, usable)
