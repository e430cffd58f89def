"""Finds where a request's last tokens occurred before: in its own text, or in its tenant's earlier answers.

A scan takes less time than keeping an index of a long prompt would, and no memory.
"""

from array import array
from collections import OrderedDict
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np

LONGEST_MATCH = 32  # a longer one says no more about the next token
_MOST_CANDIDATES = 512  # the latest places that end in the same two tokens
_TENANT_TOKENS, _ALL_TOKENS, _MOST_TENANTS = 1 << 17, 1 << 22, 4096
_BREAK = 0xFFFFFFFF  # between two answers; it is no token
_BACKWARD = np.arange(1, LONGEST_MATCH + 1)


@dataclass(slots=True)
class Repeat:
    """A request's tokens before `known` end in the same `length` tokens as `source` does before `place`."""

    source: "array[int]"
    place: int
    known: int
    length: int

    def continuation(self, count: int) -> list[int]:
        """Only a request's own text can run out, and then it is in a loop."""
        tokens = self.source[self.place : self.place + count].tolist()
        return tokens[: tokens.index(_BREAK)] if _BREAK in tokens else list(islice(cycle(tokens), count))

    def follow(self, token: int) -> bool:
        """Whether the request's next token was the one foreseen."""
        if self.source[self.place] != token:
            return False
        self.place, self.known = self.place + 1, self.known + 1
        self.length = min(self.length + 1, LONGEST_MATCH)
        return True


def find_match(tokens: "array[int]", source: "array[int]") -> Repeat | None:
    """The longest of at least two tokens, and the latest of equals."""
    if len(tokens) < 2:
        return None
    text = np.frombuffer(source, np.uint32)
    places = np.flatnonzero(text[1:-1] == tokens[-1])
    places = places[(text[places] == tokens[-2]) & (text[places + 2] != _BREAK)][: -_MOST_CANDIDATES - 1 : -1]
    if not len(places):
        return None
    places += 2
    ending = np.array(tokens[: -LONGEST_MATCH - 1 : -1], np.uint32)
    before = places[:, None] - _BACKWARD[: len(ending)]
    same = (text.take(before, mode="clip") == ending) & (before >= 0)
    lengths = np.logical_and.accumulate(same, axis=1).sum(axis=1)
    best = lengths.argmax()
    return Repeat(source, int(places[best]), len(tokens), int(lengths[best]))


class Answers:
    """Recent answers, apart for each root key. A tenant or a salt has its own, as it has its own cache."""

    def __init__(self) -> None:
        self._texts: OrderedDict[bytes, array[int]] = OrderedDict()
        self._tokens = 0

    def of(self, root_key: bytes) -> "array[int] | None":
        return self._texts.get(root_key)

    def add(self, root_key: bytes, answer: "array[int]") -> None:
        text = self._texts.pop(root_key, array("I"))
        self._tokens -= len(text)
        text += answer
        text.append(_BREAK)
        if len(text) > _TENANT_TOKENS:
            text = text[-_TENANT_TOKENS * 3 // 4 :]  # a copy, as matches point into the old one
        self._texts[root_key] = text
        self._tokens += len(text)
        while self._tokens > _ALL_TOKENS or len(self._texts) > _MOST_TENANTS:
            self._tokens -= len(self._texts.popitem(last=False)[1])
