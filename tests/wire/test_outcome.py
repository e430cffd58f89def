from transom.wire.outcome import Join, Outcome

LATE = Outcome(error="late", stopped=False)


def test_a_page_is_found_only_if_every_rank_finds_its_heads():
    join = Join(2)
    assert join.add(1, Outcome(found=[True, True, False])) is None
    assert join.add(0, Outcome(found=[True, False, True])) == Outcome(found=[True, False, False])


def test_lateness_is_told_once_all_ranks_are_heard_and_the_end_once_all_have_stopped():
    join = Join(3)
    assert [join.add(0, LATE), join.add(1, LATE), join.add(2, Outcome(found=[True]))] == [None, None, LATE]
    assert [join.add(0, Outcome(found=[True])), join.add(1, Outcome(found=[False]))] == [
        None,
        Outcome(found=[False]),
    ]


def test_a_rank_that_was_late_fails_the_whole_even_if_it_ends_before_the_others():
    """It has left the pages alone since its deadline, whatever it found."""
    join = Join(2)
    assert [join.add(0, LATE), join.add(0, Outcome(found=[True]))] == [None, None]
    assert join.add(1, Outcome(found=[True])) == Outcome(error="late")
