from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from transom.families import read_spec
from transom.wire.messages import Sampling, Score, Ticket, Tokens
from transom_router.generation.choice import Choice
from transom_router.generation.text import Detokenizer, StopScanner
from transom_router.prompt.vocabulary import Vocabulary

seeded = settings(derandomize=True, max_examples=300, deadline=None)


@pytest.fixture(scope="module")
def vocabulary(smollm_folder):
    return Vocabulary(smollm_folder, read_spec(smollm_folder))


def stream(decode, tokens, prompt=(), **options):
    detokenizer = Detokenizer(decode, prompt, **options)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@seeded
@given(st.text(st.sampled_from("a é한국어🙂👩‍👩‍👧中\n"), max_size=12))
def test_characters_split_over_tokens_arrive_whole(vocabulary, text):
    tokens = vocabulary.encode(text, 1000, add_special_tokens=False)
    assert "".join(stream(vocabulary.decode, tokens)) == text


@seeded
@given(st.lists(st.integers(0, 400) | st.integers(0, 49151), max_size=20))
def test_any_tokens_stream_to_what_they_decode_to(vocabulary, tokens):
    pieces = stream(vocabulary.decode, tokens)
    assert "".join(pieces) == vocabulary.decode(tokens)
    assert stream(vocabulary.decode, tokens, fixed_text=vocabulary.fixed_text) == pieces


def test_a_prompt_ending_inside_a_character_is_not_echoed(vocabulary):
    tokens = vocabulary.encode("hi 한국어🙂 there", 1000, add_special_tokens=False)
    for split in range(1, len(tokens)):
        output = "".join(stream(vocabulary.decode, tokens[split:], prompt=tokens[:split]))
        assert output == vocabulary.decode(tokens[split:])


def test_a_sentencepiece_tokenizer_keeps_its_spaces_and_bytes():
    pieces = ["▁Hello", "▁world", "<0xED>", "<0x95>", "<0x9C>"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert "".join(stream(tokenizer.decode, [1, 2, 3, 4, 2, 3, 4, 1], prompt=[0])) == " world한한 world"


@seeded
@given(
    st.lists(st.text("abc", min_size=1, max_size=3), min_size=1, max_size=12),
    st.lists(st.text("abc", min_size=1, max_size=5), max_size=3),
    st.sets(st.integers(1, 11)),
)
def test_the_first_stop_to_complete_trims_text_and_ids_however_tokens_are_batched(pieces, stops, cuts):
    whole = "".join(pieces)
    ends = sorted((whole.index(stop) + len(stop), whole.index(stop)) for stop in stops if stop in whole)
    end, start = ends[0] if ends else (len(whole), len(whole))
    kept = next(count for count in range(len(pieces) + 1) if len("".join(pieces[:count])) >= end)

    detokenizer = Detokenizer(lambda tokens: "".join(pieces[token] for token in tokens))
    choice = Choice([0], Sampling(len(pieces)), index=0, detokenizer=detokenizer, stops=StopScanner(stops))
    deltas = []
    for first, last in pairwise(sorted({0, len(pieces)} | {cut for cut in cuts if cut < len(pieces)})):
        if not choice.finish:
            ids, finish = list(range(first, last)), "length" if last == len(pieces) else None
            deltas.append(choice.extend(Tokens(Ticket("", 0), ids, finish, [Score(-i, 1, []) for i in ids])))
    assert "".join(piece.text for delta in deltas for piece in delta.pieces) == whole[:start]
    assert [-score.logprob for delta in deltas for score in delta.scores] == choice.output
    assert [token for delta in deltas for token in delta.token_ids] == choice.output == list(range(kept))
    assert choice.finish == ("stop" if ends else "length")


def test_the_bytes_of_tokens_add_up_to_their_text(vocabulary):
    tokens = vocabulary.encode(text := "a é 한국어🙂\n<|im_end|>", 1000, add_special_tokens=False)
    assert b"".join(map(vocabulary.spell, tokens)) == text.encode()
