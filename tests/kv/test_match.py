from hypothesis import given, settings
from hypothesis import strategies as st

from transom.kv.keys import pack_tokens, page_keys, root_key
from transom.kv.match import Match, match_pages

MASKS = st.sampled_from([7, 7, 7, 7, 6, 5, 3, 1, 0])


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.tuples(MASKS, MASKS), max_size=14), st.integers(0, 4))
def test_one_scan_agrees_with_the_rule_for_every_domain(presence, w):
    matches = match_pages([full for full, _ in presence], lambda page: presence[page][1], w, domains=3)
    for domain, match in enumerate(matches):
        full, window = ([pair[side] >> domain & 1 for pair in presence] for side in (0, 1))
        whole = [n for n in range(len(presence) + 1) if all(full[:n])]
        assert match == Match(max(whole), max(n for n in whole if all(window[max(0, n - w) : n])))


def test_usable_lengths_have_holes():
    with_window = set("efghxyzwmnop")
    lengths = {
        "abcdef": 0,
        "abcdefgh": 8,
        "abcdefxy": 8,
        "abcdefxyzw": 10,
        "abcdijklmno": 0,
        "abcdijklmnop": 12,
    }
    for text, usable in lengths.items():
        windows = [page in with_window for page in text]
        assert match_pages([1] * len(text), windows.__getitem__, 4)[0].usable == usable


def test_a_key_covers_the_format_the_salt_and_all_earlier_tokens():
    def last_key(kv_format="a", salt="b", first=1):
        return page_keys(root_key(kv_format, salt), pack_tokens([first, 2, 3, 4, 5]), 2)[-1]

    keys = [last_key(), last_key(kv_format="ab", salt=""), last_key(salt="c"), last_key(first=9)]
    assert len(set(keys)) == 4
    assert last_key() == keys[0] and len(keys[0]) >= 16
