"""Mooncake Store: a master keeps the index, and every worker lends it memory and, if asked, disk."""

import fcntl
import logging
import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from operator import not_
from pathlib import Path
from typing import Any

import numpy as np

from transom.errors import SetupError
from transom.settings.store import MooncakeAddress
from transom.transport.store.backend import Bytes, Parts, Standing, TransferAbandoned
from transom.transport.store.lent import NOTE, Held, LentMemory
from transom.transport.store.objects import SPARE
from transom.transport.store.roster import CARD_BYTES, Roster, locate, preferring
from transom.wire.work import MOST_BATCH_PAGES, STORE_BATCH_BYTES

logger = logging.getLogger(__name__)

_STORE_IS_FULL, _DOES_NOT_FIT, _ALREADY_EXISTS = -200, -600, -705
# TCP closes a stalled connection after 30 s. After 60 s, Mooncake reports failure and cancels nothing.
_CLEAN_FAILURE_SECONDS = 55
_MASTER_ERRORS = (-900, -901)
_MOST_WORKERS_ON_A_DISK = 256
_ROSTER_SECONDS, _EVICTION_POLL_SECONDS = 2, 0.02
_LEASE_SECONDS = 10  # by default. What has been asked about within them cannot be evicted.
_REORDER_SLICES = 8
_MOST_MOVED_OBJECTS = 1024  # at once


class MooncakeStore:
    """A conversation lies whole with one worker, in one copy, and moves to another when that one leaves."""

    def __init__(self, address: MooncakeAddress, lent_bytes: int, timeout: float) -> None:
        milliseconds = str(round(1000 * timeout))
        defaults = {"MC_RPC_TIMEOUT_MS": milliseconds, "MC_RPC_CONNECT_TIMEOUT_MS": milliseconds}
        defaults |= {"MC_STORE_CLIENT_SETUP_RETRIES": "1", "MC_LOG_LEVEL": "ERROR", "GLOG_minloglevel": "2"}
        os.environ.update(defaults | os.environ)
        try:
            from mooncake.store import MooncakeDistributedStore
        except ImportError as error:
            raise SetupError(
                f"--store mooncake:// needs the 'mooncake' extra and the system's libibverbs: {error}"
            ) from error
        self.identity = f"mooncake://{address.master}"
        self._address, self._lent_bytes, self._timeout = address, lent_bytes, timeout
        self._new_client, self._client = MooncakeDistributedStore, None
        self._offload = str(_claim_folder(Path(address.offload))) if address.offload else ""
        self._lent = LentMemory(lent_bytes) if lent_bytes else None
        self._card, self._notes = (
            np.empty(CARD_BYTES, np.uint8),
            np.empty((MOST_BATCH_PAGES, NOTE.size), np.uint8),
        )
        self._memories: list[Bytes] = [self._card, self._notes]
        self._joining, self._enrolling, self._placing = threading.RLock(), threading.Lock(), threading.Lock()
        try:
            self._joined()
        except OSError as error:
            logger.warning("going on without the store until it answers: %s", error)

    def register(self, memory: Bytes) -> None:
        with self._joining:
            self._memories.append(memory)
            if self._client:
                _register(self._client, memory)

    def touch(self, names: Sequence[str], stamps: Sequence[int] = ()) -> list[bool]:
        """Asking about an object renews its lease, and the master evicts the oldest leases first."""
        return [status == 1 for status in _checked(self._joined().batch_is_exist(list(names)))]

    def reorder(self, names: Sequence[str]) -> None:
        """The master takes one call's names in no order, and may evict between any two calls.

        So go forwards first: on the way back alone, the start would be all that has no lease.
        """
        size = -(-len(names) // _REORDER_SLICES)
        firsts = range(0, len(names), size or 1)
        for first in [*firsts[:-1], *reversed(firsts)]:
            self.touch(names[first : first + size])

    def get(self, names: Sequence[str], targets: Sequence[Parts]) -> list[bool | None]:
        (pointers, sizes), began = _describe(targets), time.monotonic()
        results = self._joined().batch_get_into_multi_buffers(list(names), pointers, sizes)
        if min(results) < 0 and time.monotonic() - began > _CLEAN_FAILURE_SECONDS:
            raise TransferAbandoned("Mooncake gave up on a transfer")
        for header, *_ in targets:
            header[SPARE] = 0
        return [
            result == sum(size) if result >= 0 or result == _DOES_NOT_FIT else None
            for result, size in zip(_checked(results), sizes, strict=True)
        ]

    def put(
        self, names: Sequence[str], sources: Sequence[Parts], standings: Sequence[Standing]
    ) -> list[bool]:
        homes, groups = self._homes(standings), defaultdict[tuple[str, ...], list[int]](list)
        for index, ((header, *_), standing) in enumerate(zip(sources, standings, strict=True)):
            family, segments = homes[standing.anchor, standing.family]
            header[SPARE] = np.frombuffer(NOTE.pack(family, standing.depth, int(time.time())), np.uint8)
            groups[segments].append(index)
        deadline, refused = time.monotonic() + self._timeout / 4, set()
        for segments, places in groups.items():
            refused |= self._write({names[place]: sources[place] for place in places}, segments, deadline)
        if refused and (self._offload or not self._roster.cards):
            raise OSError("Mooncake has no room until it has evicted something")
        return [name not in refused for name in names]

    def remove(self, names: Sequence[str]) -> None:
        self._joined().batch_remove(list(names), True)

    def vacate(self, seconds: float) -> None:
        if not (self._client and self._lent):
            return
        began = time.monotonic()
        with self._enrolling:
            self._roster.refresh()
            self._roster.resign()
        if not self._roster.others:
            return
        self._lent.close_to_writers(self._client, seconds)
        families = self._lent.families(began + seconds / 2)
        sizes = [each.size for held in families.values() for each in held if each.size <= self._lent_bytes]
        self.register(buffer := np.empty(max([STORE_BATCH_BYTES, *sizes]), np.uint8))
        # With more, its own oldest conversations would evict its newest.
        most, moved = sum(card.size for card in self._roster.others) // 2, 0
        for family, held in families.items():
            names: list[str] = []
            for batch in _batches(held, buffer.nbytes):
                if is_full := moved > most or not self._roster.others:
                    break
                moved += self._move(batch, buffer, family)
                names += (each.name for each in batch)
            self.reorder(names)
            if is_full:
                logger.info("the other workers have no room for the rest of this one's stored pages")
                return
        logger.info("gave %.3g GiB of stored pages to other workers", moved / 2**30)

    def _move(self, batch: list[Held], buffer: Bytes, family: int) -> int:
        """Return the bytes moved. Mooncake's own move tasks take only 16 objects a second."""
        sizes, endpoint = {each.name: each.size for each in batch}, self._roster.own_endpoint
        places = locate(self._client, [*compress(sizes, self.touch([*sizes]))])
        if not (names := [name for name in sizes if places.get(name) == endpoint]):
            return 0
        parts = [[part] for part in np.split(buffer, np.cumsum([sizes[name] for name in names]))[:-1]]
        results = _checked(self._joined().batch_get_into_multi_buffers(names, *_describe(parts)))
        read = {n: part for n, part, size in zip(names, parts, results, strict=True) if size == sizes[n]}
        self.remove([*read])
        moved, deadline = sum(map(sizes.__getitem__, read)), time.monotonic() + 1.5 * _LEASE_SECONDS
        while read and self._roster.others:
            if time.monotonic() > deadline:
                raise OSError("the other workers take none of this one's stored pages")
            with suppress(OSError):  # that holder is shunned from now on
                left = self._write(read, self._roster.choose(family, endpoint), time.monotonic() + 0.2)
                read = {name: part for name, part in read.items() if name in left}
            if read:  # they may be leaving too
                time.sleep(_EVICTION_POLL_SECONDS)
                with self._enrolling:
                    self._roster.refresh()
        return moved

    def _homes(self, standings: Sequence[Standing]) -> dict[tuple[str, int], tuple[int, tuple[str, ...]]]:
        """For each anchor and family of last resort, the family to join and the segments to prefer."""
        client, wishes = self._joined(), {(each.anchor, each.family) for each in standings}
        anchors = [*{anchor for anchor, _ in wishes if anchor}]
        places = locate(client, [*compress(anchors, self.touch(anchors))]) if anchors else {}
        families = self._read_families([*places]) if places else {}
        homes = {}
        for anchor, fallback in wishes:
            family, place = (families[anchor], places[anchor]) if anchor in families else (fallback, "")
            homes[anchor, fallback] = family, self._roster.choose(family, place)
        return homes

    def _read_families(self, names: list[str]) -> dict[str, int]:
        with self._placing:
            [results] = self._joined().get_into_ranges(
                [self._notes.ctypes.data],
                [names],
                [[[place * NOTE.size] for place in range(len(names))]],
                [[[SPARE.start]] * len(names)],
                [[[NOTE.size]] * len(names)],
            )
            notes = zip(names, results, NOTE.iter_unpack(self._notes.tobytes()), strict=False)
        return {name: note[0] for name, result, note in notes if result == [NOTE.size]}

    def _write(self, objects: Mapping[str, Parts], segments: Sequence[str], deadline: float) -> set[str]:
        """Return those for which the master has evicted nothing by the deadline."""
        while True:
            where = *_describe([*objects.values()]), preferring(segments)
            results = _checked(self._joined().batch_put_from_multi_buffers([*objects], *where))
            if failures := set(results) - {0, _ALREADY_EXISTS, _STORE_IS_FULL}:
                if len(segments) > 1:
                    self._roster.shun(segments[0])
                raise OSError(f"Mooncake refused a write, with error {min(failures)}")
            present = self.touch([*objects])  # without a lease, they would make room for the rest
            if _STORE_IS_FULL not in results:
                return set()
            objects = dict(compress(objects.items(), map(not_, present)))
            if not objects or time.monotonic() > deadline:
                return set(objects)
            time.sleep(_EVICTION_POLL_SECONDS)

    def _follow_roster(self, has_read: threading.Event) -> None:
        """On a thread of its own, since reading a frozen holder's card hangs."""
        while True:
            with self._enrolling:
                self._roster.refresh()
            has_read.set()
            time.sleep(_ROSTER_SECONDS)

    def _joined(self) -> Any:
        """A client that has joined once finds a restarted master by itself."""
        with self._joining:
            if self._client is None:
                address, client = self._address, self._new_client()
                own_host = self._probe_master()
                status = client.setup(
                    *(address.host or own_host, "P2PHANDSHAKE", 0, 0),
                    *(address.protocol, address.devices, address.master, None),
                    *(bool(address.offload), self._offload),
                )
                if status := status or (self._lent and self._lent.mount(client, address.protocol)):
                    raise OSError(f"cannot join the Mooncake master at {address.master} (error {status})")
                for memory in self._memories:
                    _register(client, memory)
                self._roster = Roster(client, self._lent_bytes, self._card)
                self._client, has_read = client, threading.Event()
                threading.Thread(target=self._follow_roster, args=(has_read,), daemon=True).start()
                has_read.wait(self._timeout / 4)
            return self._client

    def _probe_master(self) -> str:
        """Joining holds the GIL, so first see that the master is awake. Return our address towards it."""
        try:
            with socket.create_connection(self._address.master_socket, self._timeout) as connection:
                own_host: str = connection.getsockname()[0]
                connection.shutdown(socket.SHUT_WR)
                with suppress(ConnectionResetError):
                    connection.recv(1)
        except OSError as error:
            raise OSError(f"no Mooncake master answers at {self._address.master}: {error}") from error
        return own_host


def _claim_folder(parent: Path) -> Path:
    """Each worker offloads to a folder that it holds until it dies. Its successor takes it over."""
    try:
        for number in range(_MOST_WORKERS_ON_A_DISK):
            (folder := parent / f"worker-{number}").mkdir(0o700, parents=True, exist_ok=True)
            lock = os.open(folder, os.O_RDONLY)
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return folder
            os.close(lock)
    except OSError as error:
        raise SetupError(f"--store: cannot offload to {parent}: {error.strerror}") from error
    raise SetupError(f"--store: {_MOST_WORKERS_ON_A_DISK} workers offload to {parent} already")


def _batches(held: list[Held], most_bytes: int) -> Iterator[list[Held]]:
    batch: list[Held] = []
    room = most_bytes
    for each in (each for each in held if each.size <= most_bytes):
        if each.size > room or len(batch) == _MOST_MOVED_OBJECTS:
            yield batch
            batch, room = [], most_bytes
        batch.append(each)
        room -= each.size
    yield batch


def _register(client: Any, memory: Bytes) -> None:
    if memory.nbytes and (status := client.register_buffer(memory.ctypes.data, memory.nbytes)):
        raise OSError(f"Mooncake cannot register {memory.nbytes} bytes of memory (error {status})")


def _checked(results: list[int]) -> list[int]:
    if any(result in _MASTER_ERRORS for result in results):
        raise OSError("the Mooncake master does not answer")
    return results


def _describe(objects: Sequence[Parts]) -> tuple[list[list[int]], list[list[int]]]:
    pointers = [[part.ctypes.data for part in parts] for parts in objects]
    return pointers, [[part.nbytes for part in parts] for parts in objects]
