"""A store in a directory: bounded in size, and safe for several processes and across crashes."""

import errno
import fcntl
import hashlib
import os
import random
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from transom.transport.store.backend import Bytes, Parts

_BLOCK_BYTES = 4096
_SWEPT_SHARE, _MOST_SWEPT_OBJECTS = 0.1, 1 << 15


class DirectoryStore:
    """Objects appear by rename, so readers take no lock. Nothing is synced: a torn one fails its checksum.

    Writers take turns under a lock on the usage file, which they raise before writing, so one that is killed
    can only overstate it. Each process counts again before its first write, in case of a power cut. A file's
    modification time is its last use.
    """

    def __init__(self, folder: Path, size_limit: int, name: str = "transom-kv") -> None:
        self._root, self._size_limit = folder / name, size_limit
        self._has_counted = False
        self._make_root()
        self.identity = self._read_identity()

    def register(self, memory: Bytes) -> None:
        pass

    def touch(self, names: Sequence[str]) -> list[bool]:
        """Earlier names count as used later, so that a prefix outlives the pages that depend on it."""
        now = time.time_ns()
        return [self._touch(name, now - order) for order, name in enumerate(names)]

    def get(self, names: Sequence[str], targets: Sequence[Parts]) -> list[bool | None]:
        found = [self._read(name, parts) for name, parts in zip(names, targets, strict=True)]
        with suppress(OSError):  # the directory may be read-only
            self.touch(names)
        return found

    def put(self, names: Sequence[str], sources: Sequence[Parts]) -> None:
        sizes = [_size_on_disk(sum(part.nbytes for part in parts)) for parts in sources]
        while sum(sizes) > self._size_limit:
            sizes.pop()
        with self._locked() as usage:
            recorded = os.pread(usage, 32, 0).strip()
            used = int(recorded) if recorded.isdigit() and self._has_counted else self._count()
            while used + sum(sizes) > self._size_limit:
                used = self._sweep(used, used + sum(sizes) - self._size_limit)
            os.pwrite(usage, b"%32d" % (used + sum(sizes)), 0)
            for name, parts in zip(names[: len(sizes)], sources, strict=False):
                self._write(name, parts)

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(OSError):
                os.unlink(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name[:2]}/{name}"

    def _make_root(self) -> None:
        self._root.mkdir(0o700, parents=True, exist_ok=True)  # KV gives its prompt away

    def _read_identity(self) -> str:
        """Two machines may have different directories at one path, or one directory at different paths."""
        path = self._root / "identity"
        with suppress(FileExistsError):
            path.symlink_to(secrets.token_hex(16))  # made whole or not at all, even on a full disk
        return hashlib.sha256(os.fsencode(os.readlink(path))).hexdigest()[:32]

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self._make_root()  # a cache may be deleted at any time
        usage = os.open(self._root / "usage", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            os.close(usage)

    def _touch(self, name: str, now: int) -> bool:
        try:
            os.utime(self._path(name), ns=(now, now))
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # not ours to change
            return os.access(self._path(name), os.R_OK)
        return True

    def _read(self, name: str, parts: Parts) -> bool | None:
        size = sum(part.nbytes for part in parts)
        try:
            with open(self._path(name), "rb", buffering=0) as file:
                return (
                    os.fstat(file.fileno()).st_size
                    == size
                    == os.readv(file.fileno(), [p.data for p in parts])
                )
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return None
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return False

    def _write(self, name: str, parts: Parts) -> None:
        incoming, path = self._root / "incoming", self._path(name)
        try:
            with incoming.open("wb") as file:
                file.writelines(part.data for part in parts)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            incoming.replace(path)
        except OSError:
            incoming.unlink(missing_ok=True)
            raise

    def _count(self) -> int:
        self._has_counted = True
        return sum(size for _, size, _ in self._objects())

    def _sweep(self, used: int, excess: int) -> int:
        """Delete `excess` bytes and a bit more, least recently used first, and return what is then used.

        A large store is swept a sample of its folders at a time, so that no sweep takes long.
        """
        objects = sorted(islice(self._objects(), _MOST_SWEPT_OBJECTS))
        seen = sum(size for _, size, _ in objects)
        if len(objects) < _MOST_SWEPT_OBJECTS:
            used, excess = seen, excess - (used - seen)
        target = used - excess - _SWEPT_SHARE * seen
        for _, size, path in objects:
            if used <= target:
                break
            Path(path).unlink(missing_ok=True)
            used -= size
        return used

    def _objects(self) -> Iterator[tuple[int, int, str]]:
        """The last use, size and path of each."""
        shards = list(self._root.glob("[0-9a-f][0-9a-f]"))
        for shard in random.sample(shards, len(shards)):
            for entry in list(os.scandir(shard)):
                with suppress(FileNotFoundError):
                    stat = entry.stat()
                    yield stat.st_mtime_ns, _size_on_disk(stat.st_size), entry.path


def _size_on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
