"""A store in a directory: bounded in size, and safe for several processes and across crashes."""

import errno
import fcntl
import hashlib
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

from transom.transport.store.backend import Bytes, Parts, Standing

_BLOCK_BYTES = 4096
_SWEPT_SHARE, _MOST_SWEPT_OBJECTS = 0.1, 1 << 15
_SHARDS = 256
_MOST_CLOCK_SKEW_SECONDS = 60


@dataclass
class _Ledger:
    """The usage file, in fields of 32 characters. A field that is missing is -1."""

    used: int
    next_shard: int  # to sweep
    horizon: int  # the highest stamp that has had to go: below it, a page may have lost its parent

    @classmethod
    def read(cls, file: int) -> Self:
        fields = (os.pread(file, 32, 32 * place).strip() for place in range(3))
        return cls(*(int(field) if field.isdigit() else -1 for field in fields))

    def write(self, file: int) -> None:
        os.pwrite(file, b"%32d%32d%32d" % astuple(self), 0)


class DirectoryStore:
    """Objects appear by rename, so readers take no lock. Nothing is synced: a torn one fails its checksum.

    Writers take turns under a lock on the usage file, which they raise before writing, so one that is killed
    can only overstate it. Each process counts again before its first write, in case of a power cut. A file's
    modification time is its stamp, which changes only under the same lock.
    """

    def __init__(self, folder: Path, size_limit: int, name: str = "transom-kv") -> None:
        self._root, self._size_limit = folder / name, size_limit
        self._has_counted = False
        self._make_root()
        self.identity = self._read_identity()

    def register(self, memory: Bytes) -> None:
        pass

    def touch(self, names: Sequence[str], stamps: Sequence[int] = ()) -> list[bool]:
        if not stamps:
            return [os.access(self._path(name), os.R_OK) for name in names]
        with self._locked():
            return [self._raise_stamp(name, stamp) for name, stamp in zip(names, stamps, strict=True)]

    def mark_used(self, name: str) -> None:
        """For an object that is part of no prefix, and so needs no lock."""
        self._raise_stamp(name, time.time_ns() // 1000)

    def reorder(self, names: Sequence[str]) -> None:
        pass

    def get(self, names: Sequence[str], targets: Sequence[Parts]) -> list[bool | None]:
        return [self._read(name, parts) for name, parts in zip(names, targets, strict=True)]

    def put(
        self, names: Sequence[str], sources: Sequence[Parts], standings: Sequence[Standing]
    ) -> list[bool]:
        with self._locked() as usage:
            ledger = _Ledger.read(usage)
            coming = {
                self._path(name): (standing.stamp, _size_on_disk(sum(part.nbytes for part in parts)))
                for name, parts, standing in zip(names, sources, standings, strict=True)
                if standing.stamp > _believable(ledger.horizon)
            }
            if ledger.used < 0 or not self._has_counted:
                ledger.used = self._count()
            ledger.used += sum(size for _, size in coming.values())
            while coming and ledger.used > self._size_limit:
                self._sweep(ledger, coming)
            ledger.write(usage)
            for name, parts, standing in zip(names, sources, standings, strict=True):
                if self._path(name) in coming and not self._raise_stamp(name, standing.stamp):
                    self._write(name, parts, standing.stamp)
        return [self._path(name) in coming for name in names]

    def vacate(self, seconds: float) -> None:
        pass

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

    def _raise_stamp(self, name: str, stamp: int) -> bool:
        try:
            if _believable(os.stat(path := self._path(name)).st_mtime_ns // 1000) < stamp:
                os.utime(path, ns=(1000 * stamp, 1000 * stamp))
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

    def _write(self, name: str, parts: Parts, stamp: int) -> None:
        incoming, path = self._root / "incoming", self._path(name)
        try:
            with incoming.open("wb") as file:
                file.writelines(part.data for part in parts)
            os.utime(incoming, ns=(1000 * stamp, 1000 * stamp))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            incoming.replace(path)
        except OSError:
            incoming.unlink(missing_ok=True)
            raise

    def _count(self) -> int:
        self._has_counted = True
        return sum(size for shard in range(_SHARDS) for _, size, _ in self._objects(shard))

    def _sweep(self, ledger: _Ledger, coming: dict[str, tuple[int, int]]) -> None:
        """Delete objects, or strike them from `coming`, lowest stamp first.

        It frees a bit more than it must, of what is older than all that is coming. A large store is swept a
        few shards at a time, in turn, so that no sweep takes long.
        """
        shard = first = max(0, ledger.next_shard)
        objects: list[tuple[int, int, str]] = []
        while shard < first + _SHARDS and len(objects) < _MOST_SWEPT_OBJECTS:
            objects += (each for each in self._objects(shard % _SHARDS) if each[2] not in coming)
            shard += 1
        ledger.next_shard, seen = shard % _SHARDS, sum(size for _, size, _ in objects)
        if shard == first + _SHARDS:
            ledger.used = seen + sum(size for _, size in coming.values())
        slack = _SWEPT_SHARE * seen
        for stamp, size, path in sorted([*objects, *((*each, path) for path, each in coming.items())]):
            slack = 0 if path in coming else slack
            if ledger.used <= self._size_limit - slack:
                break
            if not coming.pop(path, None):
                Path(path).unlink(missing_ok=True)
            ledger.used -= size
            ledger.horizon = max(_believable(ledger.horizon), stamp)

    def _objects(self, shard: int) -> Iterator[tuple[int, int, str]]:
        """The stamp, size and path of each."""
        with suppress(FileNotFoundError, NotADirectoryError):
            for entry in list(os.scandir(f"{self._root}/{shard:02x}")):
                with suppress(FileNotFoundError):
                    stat = entry.stat()
                    yield _believable(stat.st_mtime_ns // 1000), _size_on_disk(stat.st_size), entry.path


def _believable(stamp: int) -> int:
    """One from before the clock was set back would keep every new object out."""
    return 0 if stamp > 1e6 * (time.time() + _MOST_CLOCK_SKEW_SECONDS) else stamp


def _size_on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
