"""Bytes in a file that has no name, so that nothing is left when the process ends."""

import io
import os
import tempfile
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


class Blob:
    """It is written once, from start to end, and then read by any number of threads."""

    def __init__(self, content: bytes = b"") -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = 0
        self.append(content)

    def append(self, data: "ReadableBuffer") -> None:
        rest = memoryview(data).cast("B")
        while rest:
            written = self._file.write(rest)
            self.size, rest = self.size + written, rest[written:]

    def read_into(self, buffer: "WriteableBuffer", offset: int) -> int:
        return os.preadv(self._file.fileno(), [buffer], offset)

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
