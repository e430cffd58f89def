"""Who lends memory to Mooncake. Its clients cannot list segments, so each holder keeps a card in its own."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from transom.transport.store.backend import Bytes

CARD_BYTES = 1024
_SLOTS_AT_ONCE, _MOST_ENROLMENTS = 64, 4
_SHUNNED_SECONDS = 15  # the master forgets a dead holder after 10
_MOST_PREFERENCES = 32


@dataclass(frozen=True)
class Card:
    worker: str  # a worker's ranks die together
    segment: str
    size: int


class Roster:
    """A card is an object named by its slot, which goes when its holder does."""

    def __init__(self, client: Any, lent_bytes: int, buffer: Bytes) -> None:
        self._client, self._buffer = client, buffer
        self.own = Card(f"{socket.gethostname()} {os.getppid()}", client.get_hostname(), lent_bytes)
        self.cards: dict[str, Card] = {}  # by the endpoint that a replica's description gives
        self.own_endpoint = ""  # known once it has enrolled
        self._slots: dict[str, str] = {}
        self._shunned_until: dict[str, float] = {}
        self._is_lending = lent_bytes > 0

    @property
    def others(self) -> list[Card]:
        return [card for card in self.cards.values() if card.worker != self.own.worker]

    def refresh(self) -> None:
        """Read it again, and enrol if need be, as after a restart of the master."""
        vacant = self._read()
        for _ in range(_MOST_ENROLMENTS):  # another may take the slot first
            if self._is_lending and vacant and self.own not in self.cards.values():
                self._enrol(vacant)
                vacant = self._read()

    def resign(self) -> None:
        self._is_lending = False
        if slot := self._slots.get(self.own_endpoint):
            self._client.remove(slot, True)

    def choose(self, family: int, endpoint: str = "") -> tuple[str, ...]:
        """Segments for a family that lies at `endpoint`, or nowhere yet: one worker's, then the next's."""
        cards, now = self.cards, time.monotonic()
        workers: defaultdict[str, list[str]] = defaultdict(list)
        for card in cards.values() if self._is_lending or not self.own.size else self.others:
            if self._shunned_until.get(card.segment, 0) < now:
                workers[card.worker].append(card.segment)
        if not (names := list(workers)):
            return ()
        if endpoint in cards and cards[endpoint].worker in workers:
            first = names.index(cards[endpoint].worker)
        else:  # what a holder leaves is spread over the rest. A CRC's low bits would keep it together.
            first = (xxh3_64_intdigest(endpoint.encode(), family) if endpoint else family) % len(names)
        turn = family // len(names)
        segments = [each for name in _rotated(names, first) for each in _rotated(workers[name], turn)]
        return tuple(segments[:_MOST_PREFERENCES])

    def shun(self, segment: str) -> None:
        now = time.monotonic()
        shunned = {name: until for name, until in self._shunned_until.items() if until > now}
        self._shunned_until = shunned | {segment: now + _SHUNNED_SECONDS}

    def _read(self) -> str:
        """Return the first vacant slot, if the master answers."""
        cards, slots, vacant = {}, {}, []
        for first in count(0, _SLOTS_AT_ONCE):
            names = [f"transom.holder.{slot}" for slot in range(first, first + _SLOTS_AT_ONCE)]
            if min(statuses := self._client.batch_is_exist(names)) < 0:
                return ""
            vacant += [name for name, status in zip(names, statuses, strict=True) if not status]
            for name, endpoint in locate(self._client, [n for n in names if n not in vacant]).items():
                if (
                    card := self.cards.get(endpoint)
                    if self._slots.get(endpoint) == name
                    else self._card(name)
                ):
                    cards[endpoint], slots[endpoint] = card, name
            if not any(statuses):
                break
        self.cards, self._slots = cards, slots
        return vacant[0]

    def _card(self, slot: str) -> Card | None:
        if self._client.batch_get_into([slot], [self._buffer.ctypes.data], [CARD_BYTES]) != [CARD_BYTES]:
            return None
        try:
            return msgspec.json.decode(self._buffer.tobytes(), type=Card)
        except msgspec.MsgspecError:
            return None

    def _enrol(self, slot: str) -> None:
        self._buffer[:] = np.frombuffer(msgspec.json.encode(self.own).ljust(CARD_BYTES), np.uint8)
        config = preferring([self.own.segment])
        config.with_hard_pin = True
        self._client.batch_put_from([slot], [self._buffer.ctypes.data], [CARD_BYTES], config)
        if self._card(slot) == self.own and (endpoint := locate(self._client, [slot]).get(slot)):
            self.own_endpoint = self.own_endpoint or endpoint
            if endpoint != self.own_endpoint:  # its segment is full, or the new master has yet to hear of it
                self._client.remove(slot, True)


def preferring(segments: Sequence[str]) -> Any:
    from mooncake.store import ReplicateConfig

    config = ReplicateConfig()
    config.preferred_segments = list(segments)
    return config


def locate(client: Any, names: Sequence[str]) -> dict[str, str]:
    """The endpoint of each that is in memory. Mooncake logs an error for each that is missing."""
    return {
        name: replica.get_memory_descriptor().buffer_descriptor.transport_endpoint
        for name, replicas in (client.batch_get_replica_desc(list(names)) if names else {}).items()
        for replica in replicas
        if replica.is_memory_replica()
    }


def _rotated(items: list[str], first: int) -> list[str]:
    return items[first % len(items) :] + items[: first % len(items)]
