from types import SimpleNamespace

import pytest

from transom.errors import MediaError
from transom_encoder.spool import Spool, SpoolFull

ITEM = SimpleNamespace(size=10)


def test_claimed_files_stay_until_they_are_released_or_their_claim_lapses():
    now = [0]
    spool = Spool(20, 5, lambda: now[0])
    spool.add(b"a", ITEM, "first")
    spool.add(b"b", ITEM, "second")
    with pytest.raises(SpoolFull):
        spool.add(b"c", ITEM, "third")
    spool.release("second")
    spool.add(b"c", ITEM, "third")
    assert [bool(spool.get(key)) for key in (b"a", b"b", b"c")] == [True, False, True]
    now[0] = 6
    spool.add(b"d", ITEM, "fourth")
    assert not spool.get(b"a")


def test_a_request_that_can_never_fit_is_told_so():
    spool = Spool(15, 5, lambda: 0)
    spool.add(b"a", ITEM, "one")
    with pytest.raises(MediaError, match="--media-spool"):
        spool.add(b"b", ITEM, "one")
