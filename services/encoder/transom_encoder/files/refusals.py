"""Turns a limit that is passed, or a library's failure on a file, into a MediaError."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from transom.errors import MediaError
from transom_encoder.files.limits import FileLimits

_EXHAUSTED = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE)  # the server's trouble, and no fault of the file


@contextmanager
def refusing(cause: str) -> Iterator[None]:
    """Parsers raise nearly every type of exception on bad bytes, so no list of types would be complete."""
    try:
        yield
    except (MediaError, MemoryError):
        raise
    except Exception as error:
        if type(error) is OSError and error.errno in _EXHAUSTED:
            raise
        detail = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise MediaError(f"{cause} ({detail.strip()[:200]})") from error


def check_pixels(width: int, height: int, limits: FileLimits) -> None:
    if width * height > limits.max_pixels:
        raise MediaError(f"{width}x{height} is more than the limit of {limits.max_pixels:,} pixels")


def check_duration(seconds: float, limits: FileLimits) -> None:
    if seconds > limits.max_duration + 0.1:  # encoders pad the end, and clocks round
        raise MediaError(f"it is longer than the limit of {limits.max_duration:g} seconds")


def check_samples(count: int, rate: int, limits: FileLimits) -> None:
    check_duration(count / rate, limits)
    if count > (most := limits.most_samples):
        raise MediaError(f"it is longer than the limit of {most / rate:.0f} seconds at {rate:,} Hz")
