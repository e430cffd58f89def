"""Embeddings that a machine's encoders share, as files in shared memory. A fault in it is only a miss."""

import fcntl
import logging
import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_128

from transom.errors import SetupError
from transom.transport.store.backend import Bytes, Standing
from transom.transport.store.directory import DirectoryStore
from transom_encoder.settings import MediaSettings

logger = logging.getLogger(__name__)

_FOLDER_NAME, _CHECKSUM_BYTES = "transom-embeddings", 16


class EmbeddingCache:
    def __init__(self, settings: MediaSettings, width: int, dtype: torch.dtype) -> None:
        self._width, self._dtype = width, dtype
        self._store: DirectoryStore | None = None
        self._has_warned, self._writing = False, threading.Lock()
        if not (size := settings.size("embedding_cache_size")):
            return
        folder = Path(settings.embedding_cache or f"/dev/shm/transom-{os.getuid()}").expanduser()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not settings.embedding_cache and folder.lstat().st_uid != os.getuid():
                raise PermissionError("it belongs to another user")
            self._folder, self._users = folder, os.open(folder, os.O_RDONLY)
            self._empty_if_unused()  # of what a killed encoder left
            fcntl.flock(self._users, fcntl.LOCK_SH)
            size = min(size, shutil.disk_usage(folder).total // 2)
            self._store = DirectoryStore(folder, size, _FOLDER_NAME)
            logger.info("embedding cache: up to %.3g GiB in %s", size / 2**30, folder)
        except OSError as error:
            if settings.embedding_cache:
                raise SetupError(f"--embedding-cache: cannot use {folder}: {error.strerror}") from error
            logger.warning("going on without an embedding cache in %s: %s", folder, error)

    def get(self, name: str, rows: int) -> Tensor | None:
        if self._store is None:
            return None
        embeddings, checksum = (
            torch.empty(rows, self._width, dtype=self._dtype),
            np.empty(_CHECKSUM_BYTES, np.uint8),
        )
        with suppress(OSError):
            [found] = self._store.get([name], [[checksum, content := _as_bytes(embeddings)]])
            if found and np.array_equal(checksum, _checksum(name, content)):
                self._store.mark_used(name)
                return embeddings
        return None

    def put(self, name: str, embeddings: Tensor) -> None:
        if self._store is None:
            return
        content = _as_bytes(embeddings)
        try:
            parts = [_checksum(name, content), content]
            with self._writing:  # or it could land after `close` has emptied the folder
                if self._store:
                    self._store.put([name], [parts], [Standing(time.time_ns() // 1000)])
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("cannot write to the embedding cache: %s", error)

    def close(self) -> None:
        """The last encoder to stop gives the memory back."""
        with self._writing:
            if self._store:
                self._store = None
                fcntl.flock(self._users, fcntl.LOCK_UN)
                self._empty_if_unused()
                os.close(self._users)

    def _empty_if_unused(self) -> None:
        """Every running encoder holds a shared lock on the folder."""
        with suppress(OSError):
            fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(self._folder / _FOLDER_NAME)


def _as_bytes(embeddings: Tensor) -> Bytes:
    return embeddings.contiguous().view(torch.uint8).flatten().numpy()


def _checksum(name: str, content: Bytes) -> Bytes:
    checksum = xxh3_128(name.encode())
    checksum.update(content.data)
    return np.frombuffer(checksum.digest(), np.uint8)
