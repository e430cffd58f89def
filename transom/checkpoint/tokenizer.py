"""Reads a checkpoint's tokenizer."""

from collections.abc import Collection
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from transom.checkpoint.files import BPE_FILES
from transom.checkpoint.spec import read_optional_json
from transom.errors import SetupError


def read_named_tokens(folder: Path) -> dict[str, str]:
    """Such as `eos_token`."""
    settings = read_optional_json(folder / "special_tokens_map.json")
    settings |= read_optional_json(folder / "tokenizer_config.json")
    return {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


def load_tokenizer(folder: Path, markers: Collection[str] = ()) -> Tokenizer:
    """Markers steer a model as special tokens do. Those that are only added tokens are made special."""
    path, (vocab, merges) = folder / "tokenizer.json", (folder / name for name in BPE_FILES)
    named = read_named_tokens(folder)
    try:
        if path.exists() or not vocab.exists():
            tokenizer = Tokenizer.from_file(str(path))
        else:
            path, tokenizer = vocab, Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            tokenizer.decoder = decoders.ByteLevel()
            tokenizer.add_special_tokens(list(named.values()))
    except Exception as error:  # the library raises nothing narrower
        raise SetupError(f"cannot read {path}: {error}") from error
    added = tokenizer.get_added_tokens_decoder().values()
    tokenizer.add_special_tokens([token for token in added if token.content in markers])
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def byte_symbols() -> dict[str, int]:
    """In a byte-level tokenizer, a visible byte is itself, and the others are the characters from 256 on."""
    visible = {symbol: ord(symbol) for symbol in pre_tokenizers.ByteLevel.alphabet() if ord(symbol) < 256}
    others = sorted(set(range(256)) - set(visible.values()))
    return visible | {chr(256 + index): byte for index, byte in enumerate(others)}
