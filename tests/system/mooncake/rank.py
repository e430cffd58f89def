"""A rank's dealings with Mooncake, without its engine."""

import os
from itertools import count
from unittest.mock import patch

import numpy as np

from transom.settings.store import MooncakeAddress
from transom.transport.store.backend import Standing
from transom.transport.store.mooncake import MooncakeStore
from transom.transport.store.objects import HEADER_BYTES, object_header, object_name
from transom.transport.store.roster import locate

LOOPBACK = "127.0.0.1"
OBJECT_BYTES = 16 << 10


def key_of(conversation, depth):
    return conversation.to_bytes(8) + depth.to_bytes(8)


def names_of(conversation, pages, head=0):
    return [object_name("full", key_of(conversation, depth), head) for depth in pages]


def content_of(conversation, depth, head):
    content = np.full(OBJECT_BYTES - HEADER_BYTES, (conversation + 3 * depth + head) % 251, np.uint8)
    return object_header("full", key_of(conversation, depth), head, content) + content.tobytes()


class Rank:
    """A real client of Mooncake, which moves one head."""

    def __init__(self, port, worker, head, lent):
        os.getppid = lambda: worker
        self._store = MooncakeStore(MooncakeAddress((LOOPBACK, port), host=LOOPBACK), lent, 8)
        self._head, self._buffer = head, np.empty((16, OBJECT_BYTES), np.uint8)
        self._parts = [(row[:HEADER_BYTES], row[HEADER_BYTES:]) for row in self._buffer]
        self._store.register(self._buffer)

    def holders(self):
        with self._store._enrolling:
            self._store._roster.refresh()
        return len(self._store._roster.cards)

    def worker(self):
        return {self._store._roster.own.worker}

    def write(self, conversation, pages, family):
        for row, depth in zip(self._buffer, pages, strict=False):
            row[:] = np.frombuffer(content_of(conversation, depth, self._head), np.uint8)
        anchor = names_of(conversation, [pages[0] - 1], self._head)[0] if pages[0] else ""
        standings = [Standing(0, depth, anchor, family) for depth in pages]
        return self._store.put(
            names_of(conversation, pages, self._head), self._parts[: len(pages)], standings
        )

    def reorder(self, conversation, pages):
        self._store.reorder(names_of(conversation, pages, self._head))

    def reorder_while_overfilled(self, conversation, pages, after_calls, other_pages):
        """After that many calls to the master, write pages that fit only once it has evicted some."""
        touch, calls = self._store.touch, count(1)

        def interrupted(names):
            found = touch(names)
            if next(calls) == after_calls:
                for first in other_pages[::16]:
                    self.write(conversation + 1, other_pages[first : first + 16], 0)
            return found

        with patch.object(self._store, "touch", interrupted):
            self.reorder(conversation, pages)

    def present(self, conversation, pages):
        return self._store.touch(names_of(conversation, pages, self._head))

    def is_whole(self, conversation, pages):
        found = self._store.get(names_of(conversation, pages, self._head), self._parts[: len(pages)])
        written = b"".join(content_of(conversation, depth, self._head) for depth in pages)
        return all(found) and self._buffer[: len(pages)].tobytes() == written

    def workers_with(self, conversation, pages):
        places = locate(self._store._client, names_of(conversation, pages, self._head))
        return {self._store._roster.cards[place].worker for place in places.values()}

    def vacate(self):
        self._store.vacate(60)


def serve(pipe, *arguments):
    rank = Rank(*arguments)
    while True:
        method, *arguments = pipe.recv()
        pipe.send(getattr(rank, method)(*arguments))
