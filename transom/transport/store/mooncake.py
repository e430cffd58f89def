"""Mooncake Store: a master keeps the index, and every worker lends it memory and, if asked, disk."""

import fcntl
import logging
import os
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from transom.engine.store_config import MooncakeAddress
from transom.errors import SetupError
from transom.transport.store.backend import Bytes, Parts, TransferAbandoned

logger = logging.getLogger(__name__)

_STORE_IS_FULL, _DOES_NOT_FIT, _ALREADY_EXISTS = -200, -600, -705
# TCP closes a stalled connection after 30 s. After 60 s, Mooncake reports failure and cancels nothing.
_CLEAN_FAILURE_SECONDS = 55
_MASTER_ERRORS = (-900, -901)
_MOST_WORKERS_ON_A_DISK = 256


class MooncakeStore:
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
        self._memories: list[Bytes] = []
        self._joining = threading.RLock()
        try:
            self._joined()
        except OSError as error:
            logger.warning("going on without the store until it answers: %s", error)

    def register(self, memory: Bytes) -> None:
        with self._joining:
            self._memories.append(memory)
            if self._client:
                _register(self._client, memory)

    def touch(self, names: Sequence[str]) -> list[bool]:
        """Asking about an object renews its lease, and the master evicts the oldest leases first."""
        return [status == 1 for status in _checked(self._joined().batch_is_exist(list(names)))]

    def get(self, names: Sequence[str], targets: Sequence[Parts]) -> list[bool | None]:
        (pointers, sizes), began = _describe(targets), time.monotonic()
        results = self._joined().batch_get_into_multi_buffers(list(names), pointers, sizes)
        if min(results) < 0 and time.monotonic() - began > _CLEAN_FAILURE_SECONDS:
            raise TransferAbandoned("Mooncake gave up on a transfer")
        return [
            result == sum(size) if result >= 0 or result == _DOES_NOT_FIT else None
            for result, size in zip(_checked(results), sizes, strict=True)
        ]

    def put(self, names: Sequence[str], sources: Sequence[Parts]) -> None:
        results = _checked(self._joined().batch_put_from_multi_buffers(list(names), *_describe(sources)))
        if _STORE_IS_FULL in results:
            raise OSError("Mooncake has no room until it has evicted something")
        if failures := set(results) - {0, _ALREADY_EXISTS}:
            raise OSError(f"Mooncake refused a write, with error {min(failures)}")

    def remove(self, names: Sequence[str]) -> None:
        self._joined().batch_remove(list(names), True)

    def _joined(self) -> Any:
        """A client that has joined once finds a restarted master by itself."""
        with self._joining:
            if self._client is None:
                address, client = self._address, self._new_client()
                own_host = self._probe_master()
                status = client.setup(
                    *(address.host or own_host, "P2PHANDSHAKE", self._lent_bytes, 0),
                    *(address.protocol, address.devices, address.master, None),
                    *(bool(address.offload), self._offload),
                )
                if status:
                    raise OSError(f"cannot join the Mooncake master at {address.master} (error {status})")
                for memory in self._memories:
                    _register(client, memory)
                self._client = client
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
