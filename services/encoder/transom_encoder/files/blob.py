"""Bytes in a file that has no name, so that nothing is left when the process ends."""

import io
import os
import tempfile
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


class Blob:
    """It is written once, from start to end, and then read by any number of threads and processes."""

    def __init__(self, content: bytes = b"") -> None:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        self._descriptor, self.size = file.fileno(), 0
        self.append(content)

    @classmethod
    def of(cls, descriptor: int) -> "Blob":
        """Another process's. The caller closes the descriptor."""
        blob = cls.__new__(cls)
        blob._descriptor = descriptor
        blob.measure()
        return blob

    def fileno(self) -> int:
        return self._descriptor

    def measure(self) -> None:
        """Learn what another process has written."""
        self.size = os.lseek(self._descriptor, 0, os.SEEK_END)

    def append(self, data: "ReadableBuffer") -> None:
        rest = memoryview(data).cast("B")
        while rest:
            written = os.write(self._descriptor, rest)
            self.size, rest = self.size + written, rest[written:]

    def read_into(self, buffer: "WriteableBuffer", offset: int) -> int:
        return os.preadv(self._descriptor, [buffer], offset)

    def open(self) -> io.BufferedReader:
        """A reader with a position of its own."""
        return io.BufferedReader(_Reader(self))


class _Reader(io.RawIOBase):
    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        count = self._blob.read_into(buffer, self._position)
        self._position += count
        return count

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._blob.size)[whence])
        return self._position
