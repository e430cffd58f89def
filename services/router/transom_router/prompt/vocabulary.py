"""A model's tokens: from text, to text, and which of them end an answer."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, pre_tokenizers

from transom.checkpoint.spec import ModelSpec, read_optional_json
from transom.checkpoint.tokenizer import byte_symbols, load_tokenizer, read_named_tokens
from transom_router.errors import ApiError, Overflow
from transom_router.formats.pieces import Markers
from transom_router.prompt.long_text import encode_in_pieces
from transom_router.prompt.template_traits import read_format
from transom_router.request.lanes import stop_if_abandoned
from transom_router.request.options import GenerationDefaults, read_defaults

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_COUNTED_PAST_CONTEXT = 1 << 16  # so that a client learns how much it must cut
_MOST_QUICK_TOKENS = 4096


class Vocabulary:
    """Encoding releases the GIL, so call it from a thread."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self.size, form = spec.vocab_size, read_format(folder)
        self._tokenizer, self._literal_tokenizer = (load_tokenizer(folder, form.spellings) for _ in range(2))
        self._literal_tokenizer.encode_special_tokens = True
        _never_prepend(self._literal_tokenizer.pre_tokenizer)
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))
        self._before, self._after = _added_around(self._tokenizer)
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._symbols = byte_symbols() if "ByteLevel" in repr(self._tokenizer.decoder) else None
        self.fixed_text = lru_cache(self.size)(self._fixed_text)

        self.special_ids = {token.content: number for number, token in self._added.items() if token.special}
        spellings = sorted(self.special_ids, key=len, reverse=True)
        self.special = re.compile(f"({'|'.join(map(re.escape, spellings)) or '(?!)'})")
        ids = {name: self.special_ids[name] for name in form.spellings if name in self.special_ids}
        self.markers = Markers(ids, form.brackets)
        self.format = form(self.markers)
        self._hidden = set(self.special_ids.values()) - set(self.markers.ids.values())

        self.defaults = read_defaults(
            read_optional_json(folder / "generation_config.json"), "generation_config"
        )
        ends = [self._tokenizer.token_to_id(read_named_tokens(folder).get("eos_token", ""))]
        for config in (self.defaults, *_ends_in_config(folder)):
            listed = config.eos_token_id
            ends += listed if isinstance(listed, list) else [listed]
        ends += map(self.special_ids.get, form.stops)
        never = {self.special_ids.get(name) for name in form.never_stops}
        self.end_ids = frozenset(end for end in {*ends} - never if end is not None and 0 <= end < self.size)

    def is_hidden(self, token: int) -> bool:
        """Special tokens are left out of an answer's text. Markers are not."""
        return token in self._hidden

    def decode(self, tokens: Sequence[int], *, keep_special: bool = False) -> str:
        shown = [token for token in tokens if keep_special or token not in self._hidden]
        if len(shown) > _MOST_QUICK_TOKENS:  # only a batch releases the GIL
            return str(self._tokenizer.decode_batch([shown], skip_special_tokens=False)[0])
        text: str = self._tokenizer.decode(shown, skip_special_tokens=False)
        return text

    def _fixed_text(self, token: int) -> str:
        """Empty unless the token is whole characters that do not depend on its neighbours."""
        text = self.decode([token]) if isinstance(self._tokenizer.decoder, decoders.ByteLevel) else ""
        return "" if "\ufffd" in text else text

    def spell(self, token: int) -> bytes:
        """It may be a part of a character."""
        piece: str = self._tokenizer.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._symbols:
            return bytes(self._symbols.get(symbol, ord("?")) for symbol in piece)
        byte = _BYTE_TOKEN.fullmatch(piece)
        return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

    def check_ids(self, tokens: Sequence[int], param: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.size:
            raise ApiError(400, f"{param}: token ids must be from 0 to {self.size - 1}", param=param)

    def encode(self, text: str, context: int, *, add_special_tokens: bool) -> list[int]:
        self._check_length(len(text), context)
        ids = self._encode(self._tokenizer, text, context, 0)
        return [*self._before, *ids, *self._after] if add_special_tokens else ids

    def encode_literally(self, texts: list[str], context: int) -> list[list[int]]:
        """The stretches of one prompt that lie between its special tokens."""
        self._check_length(sum(map(len, texts)), context)
        stretches, taken = list[list[int]](), 0
        for text in texts:
            is_plain_start = not stretches and not self.special.search(text)
            tokenizer = self._tokenizer if is_plain_start else self._literal_tokenizer
            stretches.append(self._encode(tokenizer, text, context, taken))
            taken += len(stretches[-1]) + 1
        return stretches

    def _encode(self, tokenizer: Tokenizer, text: str, context: int, taken: int) -> list[int]:
        def encode(piece: str) -> list[int]:
            stop_if_abandoned()
            ids: list[int] = tokenizer.encode_batch_fast([piece], add_special_tokens=False)[0].ids
            return ids

        ids: list[int] = []
        for piece in encode_in_pieces(text, encode, self._longest_token, context=context):
            ids += piece
            if taken + len(ids) > (most := context + _COUNTED_PAST_CONTEXT):
                raise Overflow(context, f"the prompt has over {most} tokens", tokens=most)
        return ids

    def _check_length(self, characters: int, context: int) -> None:
        """Refuse what cannot fit however it is split, before spending time on it."""
        if characters > context * self._longest_token:
            raise Overflow(context, f"the prompt has {characters} characters")


def _ends_in_config(folder: Path) -> list[GenerationDefaults]:
    """From the file, since a spec lets the text model's keys hide the outer ones."""
    config = read_optional_json(folder / "config.json")
    levels = (config, config.get("text_config") or {})
    return [read_defaults({"eos_token_id": level.get("eos_token_id")}, "config") for level in levels]


def _added_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that it puts before and after a text."""
    sample = tokenizer.encode("a")
    own = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])


def _never_prepend(splitter: Any) -> None:
    """Pieces are encoded apart, and only a text's first may get the leading space of SentencePiece."""
    parts: Any = splitter if isinstance(splitter, pre_tokenizers.Sequence) else [splitter]
    for part in parts:
        if isinstance(part, pre_tokenizers.Metaspace) and part.prepend_scheme == "first":
            part.prepend_scheme = "never"
