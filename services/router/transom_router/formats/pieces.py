"""What a model's output is made of."""

from collections.abc import Mapping
from itertools import groupby
from typing import Literal, NamedTuple

Kind = Literal["text", "reasoning", "call", "arguments"]
_FIRST_SIGN = 0xD800  # surrogates, which no decoded text holds


class Piece(NamedTuple):
    """A call's text is its function's name. Arguments belong to the call before them."""

    kind: Kind
    text: str


def merged(pieces: list[Piece]) -> list[Piece]:
    if len(pieces) == 1 and pieces[0].text:
        return pieces
    whole: list[Piece] = []
    for kind, run in groupby((piece for piece in pieces if piece.text), lambda piece: piece.kind):
        texts = [piece.text for piece in run]
        whole += [Piece(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
    return whole


class Brackets(NamedTuple):
    """The tags around reasoning and around a call."""

    think: str = "<think>"
    think_end: str = "</think>"
    call: str = "<tool_call>"
    call_end: str = "</tool_call>"


class Markers:
    """Where a marker is a token, only that token counts, so a model can quote it in pieces. A parser then
    sees the token as a sign of one character."""

    def __init__(self, ids: Mapping[str, int], brackets: Brackets | None = None) -> None:
        self.ids, self.brackets = ids, brackets or Brackets()
        self._signs = {marker: chr(_FIRST_SIGN + n) for n, marker in enumerate(ids)}
        self.think, self.think_end, self.call, self.call_end = self.seen(*self.brackets)
        self._by_token = {token: (marker, self._signs[marker]) for marker, token in ids.items()}
        self._spellings = {ord(sign): marker for marker, sign in self._signs.items()}

    def seen(self, *markers: str) -> tuple[str, ...]:
        """As a parser sees them."""
        return tuple(self._signs.get(marker, marker) for marker in markers)

    def drop(self, text: str) -> str:
        """Without its signs."""
        return text if text.isascii() else text.translate(dict.fromkeys(self._spellings))

    def sign(self, token: int, text: str) -> str:
        """`text` ends with the token's."""
        if token not in self._by_token:
            return text
        marker, sign = self._by_token[token]
        return text.removesuffix(marker) + sign

    def spell(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._spellings)
