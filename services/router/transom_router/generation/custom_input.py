"""A custom tool takes one text. The model writes it as an argument, and the client gets it bare."""

import json
import re
from collections.abc import Collection, Iterator

from transom_router.formats.pieces import Piece
from transom_router.request.messages import read_arguments
from transom_router.request.tools import CUSTOM_INPUT

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?:(?i:d[89ab][\da-f]{2})\\u(?i:d[c-f][\da-f]{2})|(?i:(?!d[89a-f])[\da-f]{4})))*+'
)


class CustomInputs:
    def __init__(self, names: Collection[str]) -> None:
        self.names = names
        self._arguments: str | None = None  # of the custom call that is open
        self._read = self._sent = 0

    def unwrap(self, pieces: list[Piece], *, last: bool) -> Iterator[Piece]:
        for piece in pieces:
            if piece.kind == "arguments" and self._arguments is not None:
                self._arguments += piece.text
                yield Piece("arguments", self._fresh(self._arguments))
            elif piece.text:
                yield from self._close()
                if piece.kind == "call" and piece.text in self.names:
                    self._arguments, self._read, self._sent = "", 0, 0
                yield piece
        if last:
            yield from self._close()

    def _fresh(self, arguments: str) -> str:
        if not self._read and (opening := _OPENING.match(arguments)):
            self._read = opening.end()
        if not (self._read and (whole := _WHOLE_CHARACTERS.match(arguments, self._read))):
            return ""
        text: str = json.loads(f'"{whole[0]}"', strict=False)
        self._read, self._sent = whole.end(), self._sent + len(text)
        return text

    def _close(self) -> Iterator[Piece]:
        """A model may give its one argument another name. With several, the tool gets to see them all."""
        arguments, self._arguments = self._arguments, None
        if arguments is not None:
            given = read_arguments(arguments)
            text = given.get(CUSTOM_INPUT, arguments if len(given) > 1 else next(iter(given.values()), ""))
            if CUSTOM_INPUT in given or not self._read:
                text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
                yield Piece("arguments", text[self._sent :])
