from itertools import permutations

import pytest

from transom.kv.eviction import HELD, Outlook, Ranking, Worth, next_victims


@pytest.mark.parametrize("order", [*permutations([("fetched", HELD), ("just left", Worth(1, passing=True))])])
def test_a_prefix_that_is_being_fetched_outlasts_a_conversation_that_has_just_passed_through(order):
    """The clock moves only when a request leaves, so the two are of one age."""
    ranking = Ranking(lambda: 7.0)
    for item, worth in order:
        ranking.add([item], worth)
    assert list(next_victims([ranking], Outlook(7.0, 0.0, is_overloaded=False)).items) == ["just left"]
