"""A text that is tokenised in pieces gets the tokens of the whole."""

import random
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from transom.checkpoint.tokenizer import load_tokenizer
from transom.families import read_spec
from transom_router.errors import ApiError
from transom_router.prompt.long_text import encode_in_pieces
from transom_router.prompt.vocabulary import Vocabulary

PROSE = (Path(__file__).parents[3] / "docs/architecture.md").read_text()
RUNS = ["x", "ab", " ", "\n", " \n", "0", "1234567", "=", "漢字", "🙂", "e\u0301", "<|im_end|>", "'s"]
GROUPED_DIGITS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def mixed_text(seed):
    rng, parts = random.Random(seed), []
    for _ in range(12):
        start = rng.randrange(len(PROSE))
        parts += [PROSE[start : start + rng.choice([0, 9, 3000])], rng.choice(RUNS) * rng.randrange(2500)]
    return "".join(parts)


def trained(family):
    tokenizer = Tokenizer(models.BPE())
    if family == "grouped digits":
        tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(GROUPED_DIGITS), "isolated")]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(vocab_size=900, max_token_length=20, special_tokens=["<|im_end|>"])
    tokenizer.train_from_iterator([*PROSE.splitlines(), *(run * 40 for run in RUNS * 20)], trainer)
    return tokenizer


@pytest.mark.parametrize("family", ["smollm", "grouped digits", "sentencepiece"])
def test_pieces_add_up_to_the_whole(family, smollm_folder):
    tokenizer = load_tokenizer(smollm_folder) if family == "smollm" else trained(family)
    longest = max(map(len, tokenizer.get_vocab()))

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False).ids

    for seed in range(10):
        pieces = list(encode_in_pieces(text := mixed_text(seed), encode, longest, size=1))
        assert len(pieces) > 2 and [token for piece in pieces for token in piece] == encode(text), seed


def test_a_long_text_gets_its_special_tokens_once(smollm_folder, tmp_path):
    tokenizer = load_tokenizer(smollm_folder)
    ends = [("<|im_start|>", 1), ("<|im_end|>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A <|im_end|>", None, ends)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_bytes((smollm_folder / "config.json").read_bytes())
    vocabulary = Vocabulary(tmp_path, read_spec(tmp_path))
    for text in ("", PROSE * 8):
        assert vocabulary.encode(text, 1 << 20, add_special_tokens=True) == tokenizer.encode(text).ids


def test_no_piece_is_ever_large():
    with pytest.raises(ApiError, match="cannot be split"):
        list(encode_in_pieces(" " * 600_000, lambda text: list(text.encode()), 1))
