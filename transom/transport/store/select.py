"""From --store to a back end."""

import errno
import logging
from dataclasses import replace
from pathlib import Path

from transom.errors import SetupError
from transom.settings.store import MooncakeAddress, StoreConfig
from transom.transport.store.backend import Backend
from transom.transport.store.directory import DirectoryStore
from transom.transport.store.loopback import LOOPBACK, require_confinement, stays_on_loopback
from transom.transport.store.mooncake import MooncakeStore

logger = logging.getLogger(__name__)

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)


def open_store(config: StoreConfig, host: str = LOOPBACK, ranks: int = 1) -> Backend | None:
    """`host` is where the worker listens."""
    if (place := config.place()) is None:
        return None
    size = config.size_bytes()
    if isinstance(place, MooncakeAddress):
        if stays_on_loopback(config, host):
            require_confinement()
            place = replace(place, host=LOOPBACK)
        size //= ranks  # each is a client of its own
        logger.info("store: Mooncake at %s, with %.3g GiB lent to it", place.master, size / 2**30)
        return MooncakeStore(place, size, config.store_timeout)
    folder = Path(place).expanduser().absolute()
    logger.info("store: up to %.3g GiB in %s", size / 2**30, folder)
    try:
        return DirectoryStore(folder, size)
    except OSError as error:
        if error.errno not in _DISK_IS_FULL:
            raise SetupError(f"--store: cannot use {folder}: {error.strerror}") from error
        logger.warning("going on without a store: %s", error)
        return None
