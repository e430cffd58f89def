"""What the store must know of each request's pages to keep them together, and to evict them end first."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

from transom.kv.cache import PageTable
from transom.wire.messages import Home
from transom.wire.work import Span

_MOST_REMEMBERED = 4096

Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(eq=False, slots=True)
class Prefix:
    """One request's finished pages."""

    keys: Sequence[bytes]
    pages: int = 0
    used_at: float = -math.inf  # when its whole chain was last counted as used
    pages_then: int = 0
    fork: int = 0  # leading pages that were in the store before it came
    shared: int = 0  # leading pages that other conversations have too, and that need not lie with the rest
    reach: float = math.inf  # the store has no room for pages from here on
    anchor: bytes = b""
    family: int = 0
    given: Home | None = None  # by its prefiller

    def span(self, depth: int, pages: int) -> Span:
        return Span(pages, depth, round(self.used_at * 1e6), self.anchor, self.family)


class Prefixes:
    def __init__(self) -> None:
        self._of: dict[PageTable, Prefix] = {}
        # By the next page that each will finish. Thousands may be at the same one.
        self._next_at: defaultdict[int, dict[PageTable, None]] = defaultdict(dict)
        self._successors: dict[bytes, bytes] = {}
        self._families = count(random.getrandbits(31))

    def open(self, table: PageTable) -> None:
        self._of[table] = Prefix(table.keys)
        self._next_at[table.handed_over][table] = None

    def close(self, table: PageTable) -> Prefix | None:
        if prefix := self._of.pop(table, None):
            self._unlist(table, prefix.pages or table.handed_over)
        return prefix

    def home_of(self, table: PageTable) -> Home | None:
        prefix = self._of[table]
        return Home(prefix.family, prefix.shared) if prefix.pages else None

    def join(self, table: PageTable, home: Home) -> None:
        self._of[table].given = home

    def finishing(self, keys: Sequence[bytes], first: int) -> Prefix | None:
        """The one that has just finished these pages."""
        end = first + len(keys)
        for table in self._next_at.get(first, ()):
            if table.finished == end:
                self._unlist(table, first)
                self._next_at[end][table] = None
                return self._of[table]
        return None

    def place(self, prefix: Prefix, handed_over: int) -> None:
        """A next turn joins its conversation. Where requests keep parting, each founds a family."""
        keys, fork = prefix.keys, prefix.fork
        if 0 < fork < len(keys):
            successor = self._successors.get(keys[fork - 1], keys[fork])
            remember(self._successors, keys[fork - 1], successor)
            prefix.shared = fork if successor != keys[fork] else 0
        if prefix.given and fork < handed_over:  # otherwise its prefiller had nothing new to place
            prefix.family, prefix.shared = prefix.given
            prefix.anchor = keys[fork - 1] if fork > prefix.shared else b""
        elif fork > prefix.shared:
            prefix.anchor, prefix.family = keys[fork - 1], int.from_bytes(keys[fork - 1][:4])
        else:
            prefix.family = next(self._families) % (1 << 32)

    def _unlist(self, table: PageTable, at: int) -> None:
        del self._next_at[at][table]
        if not self._next_at[at]:
            del self._next_at[at]


def remember(memory: dict[Key, Value], key: Key, value: Value) -> None:
    memory.pop(key, None)
    memory[key] = value
    if len(memory) > _MOST_REMEMBERED:
        del memory[next(iter(memory))]
