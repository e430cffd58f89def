"""The default store: a folder that belongs to one `transom serve`, and goes when it ends.

A server holds a lock file in its folder, so one whose lock is free was left by a crash. A folder without
that file is somebody else's, whatever its name.
"""

import fcntl
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transom.paths import cache_root

logger = logging.getLogger(__name__)

_PREFIX = "transom-serve-"
_LOCK = "private-store.lock"  # a file, since NFS locks only what is open for writing


def _parents() -> tuple[Path, ...]:
    """The temporary folder comes last, as it may be held in memory. It serves where home is read-only."""
    return cache_root(), Path(os.environ.get("TMPDIR") or "/tmp")


@contextmanager
def private_store() -> Iterator[Path | None]:
    """A new folder that only this user can enter, or None if there is no room for one."""
    for parent in _parents():
        try:
            folder, lock = _make(parent.absolute())
        except OSError as error:
            logger.warning("cannot keep a store in %s: %s", parent, error.strerror)
            continue
        try:
            yield folder
        finally:
            _remove(folder, lock)
        return
    yield None


def clear_abandoned() -> None:
    for parent in _parents():
        with suppress(OSError):
            for folder in list(parent.glob(f"{_PREFIX}*")):
                with suppress(OSError):
                    _clear_if_abandoned(folder)


def _clear_if_abandoned(folder: Path) -> None:
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
        return
    lock = os.open(folder / _LOCK, os.O_RDWR)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
        raise
    logger.info("clearing %s, which an earlier server left", folder)
    _remove(folder, lock)


def _make(parent: Path) -> tuple[Path, int]:
    parent.mkdir(parents=True, exist_ok=True)
    while True:  # until it is locked, another server that is starting may clear it
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        if os.fstat(lock).st_nlink:
            return folder, lock
        os.close(lock)


def _remove(folder: Path, lock: int) -> None:
    """The lock file goes last, so that the next start finishes a removal that was cut short."""
    for path in folder.glob("*/"):
        shutil.rmtree(path, ignore_errors=True)
    if any(path.is_dir() for path in folder.glob("*")):
        logger.error("could not remove all of %s, which gives prompts away", folder)
    else:
        with suppress(OSError):
            (folder / _LOCK).unlink()
    os.close(lock)  # NFS keeps a trace of a file for as long as it is open
    with suppress(OSError):
        folder.rmdir()
