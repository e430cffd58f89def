"""UCX's settings, and which transports it opens and chooses. NIXL passes on none of this."""

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from transom.wire.status import Transport

_READ_TABLES = "*memory read*"  # UCX prints the protocols of each new kind of read that matches
_ROW = re.compile(r"\.\.inf +\|.*\|(.*)\|")  # the largest sizes, as pages are
_TABLE_LINE = re.compile(r"^\[[^]]*\] \[[^]]*\] +[|+].*\n", re.MULTILINE)
_STDOUT = 1
_libc = ctypes.CDLL(None)


def configure(*, on_gpu: bool) -> None:
    """Call it before NIXL is imported. The user's own settings stand."""
    defaults = {
        "UCX_PROTO_INFO": _READ_TABLES,
        "UCX_RCACHE_MAX_UNRELEASED": "1024",  # without a limit, UCX keeps a record of every munmap
    }
    if on_gpu:
        defaults["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"  # or GPUs without NVLink read by TCP
        # A cached mapping would keep a dead peer's pools from its successor for good (openucx/ucx#11753).
        defaults["UCX_CUDA_IPC_CACHE"] = "n"
    os.environ.update(defaults | os.environ)


def opened_components() -> list[str]:
    """Such as cma, cuda_ipc, ib and tcp: those in which this process's agents found a device to use."""
    maps = Path("/proc/self/maps").read_text()
    # NIXL's wheel has its own copy of UCX, whose libraries have a hash in their names.
    paths = re.findall(r"/.*/libucs-.*", maps) or re.findall(r"/.*/libucs\.so.*", maps)
    library = ctypes.CDLL(paths[0])

    def entries(folder: str) -> list[str]:
        names: list[str] = []
        visitor = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)
        library.ucs_vfs_path_list_dir(
            folder.encode(), visitor(lambda name, _: names.append(name.decode())), None
        )
        return names

    return sorted(
        name for name in entries("/uct/component") if entries(f"/uct/component/{name}/memory_domain")
    )


@contextmanager
def noting_choices(note: Callable[[Transport], None]) -> Iterator[None]:
    """UCX tells its choice only on standard output, as it starts the first read of a kind."""
    with open(os.memfd_create("ucx"), "rb") as capture:
        _flush()
        original = os.dup(_STDOUT)
        os.dup2(capture.fileno(), _STDOUT)
        try:
            yield
        finally:
            _flush()
            os.dup2(original, _STDOUT)
            os.close(original)
            capture.seek(0)
            text = capture.read().decode(errors="replace")
            for transport in parse_choices(text):
                note(transport)
            unasked = os.environ["UCX_PROTO_INFO"] == _READ_TABLES
            print(_TABLE_LINE.sub("", text) if unasked else text, end="", flush=True)


def parse_choices(tables: str) -> Iterator[Transport]:
    """A table has a title such as 'remote memory read by ucp_get* into cuda/GPU0 from cuda/dev[0]'."""
    source = None
    for line in tables.splitlines():
        if " by ucp_" in line:
            source = re.search(r"memory read .* from (\w+)", line)
        elif source and (row := _ROW.search(line)):
            # Lanes are written as transport/device, with shares between them if there are several.
            names = sorted(set(re.findall(r"(?<![\w/:.-])(\w+)/", row[1])))
            yield Transport("host" if source[1] == "host" else "gpu", "+".join(names) or "unknown")


def _flush() -> None:
    _libc.fflush(ctypes.c_void_p.in_dll(_libc, "stdout"))
