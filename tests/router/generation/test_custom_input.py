"""A custom tool's text, from the arguments that the model wrote."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from transom_router.formats.pieces import Piece, merged
from transom_router.generation.custom_input import CustomInputs


def unwrap(arguments, step):
    """The pieces before the call ends, and all of them."""
    inputs, texts = CustomInputs({"patch"}), [arguments[i : i + step] for i in range(0, len(arguments), step)]
    pieces = [Piece("call", "patch"), *(Piece("arguments", text) for text in texts)]
    early = [each for piece in pieces for each in inputs.unwrap([piece], last=False)]
    following = [Piece("call", "other"), Piece("arguments", "{}")]
    return merged(early), merged([*early, *inputs.unwrap(following, last=True)])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text(min_size=1), st.booleans(), st.integers(1, 9))
def test_the_text_streams_whole_however_it_is_escaped_and_cut(text, is_ascii, step):
    early, whole = unwrap(json.dumps({"input": text}, ensure_ascii=is_ascii), step)
    assert early == [("call", "patch"), ("arguments", text)]
    assert whole == [*early, ("call", "other"), ("arguments", "{}")]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "+a"}', "+a"),
        ('{"why": "b", "input": "+a"}', "+a"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ('{"input": "+a\\u00', "+a"),
    ],
)
def test_a_call_of_another_shape_loses_nothing(arguments, text):
    assert unwrap(arguments, 3)[1][1] == ("arguments", text)
