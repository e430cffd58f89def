"""Which holder a conversation goes to."""

import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from transom.transport.store.roster import Card, Roster


@pytest.mark.parametrize("heirs", [2, 3, 4])
def test_what_a_holder_inherited_is_spread_again_when_it_leaves(heirs):
    roster = Roster(SimpleNamespace(get_hostname=str), 0, np.empty(0, np.uint8))
    roster.cards = {f"heir {n}": Card(f"worker {n}", f"segment {n}", 1) for n in range(heirs)}
    rng = random.Random(heirs)
    for _ in range(10):
        first, second = (f"127.0.0.1:{rng.randrange(15000, 17000)}" for _ in range(2))
        inherited = [family for family in range(1000, 3000) if roster.choose(family, first)[0] == "segment 0"]
        shares = Counter(roster.choose(family, second)[0] for family in inherited)
        assert max(shares.values()) < 1.3 * len(inherited) / heirs
