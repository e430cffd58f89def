"""Keeps Mooncake on loopback. Its ports have no authentication, and no setting says where they listen."""

import ctypes
import os
from pathlib import Path

from transom.errors import SetupError
from transom.kernels.cpu.build import build_library, find_compiler
from transom.settings.store import MooncakeAddress, StoreConfig
from transom.text import is_loopback

LOOPBACK = "127.0.0.1"


def stays_on_loopback(config: StoreConfig, host: str) -> bool:
    """A worker at `host` opens no port beyond its own reach, unless the `host` option asks for it."""
    address = config.place()
    if not isinstance(address, MooncakeAddress) or not is_loopback(host):
        return False
    if not address.host and not is_loopback(address.master_socket[0]):
        raise SetupError(
            f"--store: this worker is on loopback, where other users of the master at {address.master} "
            "cannot reach it; add the option host=ADDRESS to open Mooncake's ports to the network"
        )
    return is_loopback(address.host or LOOPBACK)


def confining_variables() -> dict[str, str]:
    """For a new process, whose `bind` they replace."""
    if not find_compiler():
        raise SetupError("--store: keeping Mooncake on loopback needs a C compiler, or the 'compiler' extra")
    library = build_library([Path(__file__).with_suffix(".c")], [])
    return {"LD_PRELOAD": f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()}


def require_confinement() -> None:
    """The loader goes on without a library that it cannot preload."""
    if not hasattr(ctypes.CDLL(None), "transom_binds_to_loopback"):
        raise SetupError(
            "--store: cannot preload the library that keeps Mooncake on loopback; "
            "set XDG_CACHE_HOME to a folder that may hold programs, with no space or colon in its path"
        )
