import random
from collections import defaultdict

import pytest

from transom.kv.index import FleetIndex
from transom.kv.layout import POOLS, TIERS
from transom.kv.match import Match

KEYS = [bytes([page]) for page in range(8)]


@pytest.mark.parametrize("seed", range(5))
def test_the_index_agrees_with_each_domains_own_pages_as_domains_come_and_go(seed):
    rng, index, truth, stores = random.Random(seed), FleetIndex(), {}, {}
    for _ in range(1500):
        if len(truth) < 2 or rng.random() < 0.03:
            member = index.join(store := rng.choice("ab"))
            truth[member], stores[member] = defaultdict(set), store
        member, shelf = rng.choice(list(truth)), (rng.choice(TIERS), rng.choice(POOLS))
        if (draw := rng.random()) < 0.03:
            index.leave(member)
            del truth[member]
        elif draw < 0.5:
            index.add(member, *shelf, keys := rng.sample(KEYS, 3))
            truth[member][shelf].update(keys)
        else:
            index.remove(member, *shelf, keys := rng.sample(KEYS, 2))
            truth[member][shelf].difference_update(keys)
        matches = index.match(KEYS, 2)
        for member in truth:
            held = {pool: set() for pool in POOLS}
            for tier, match in zip(TIERS, matches[member], strict=True):
                sharing = [m for m in truth if stores[m] == stores[member]] if tier == "store" else [member]
                for pool in POOLS:
                    held[pool].update(*(truth[other][tier, pool] for other in sharing))
                full = max(n for n in range(9) if held["full"].issuperset(KEYS[:n]))
                usable = max(n for n in range(full + 1) if held["window"].issuperset(KEYS[max(0, n - 2) : n]))
                assert match == Match(full, usable)
