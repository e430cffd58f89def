"""Measures how fast all the cores together can read and multiply."""

import ctypes
import mmap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.peers.processes import CORES
from transom.kernels.cpu.build import build_library

SOURCE = Path(__file__).with_name("peaks.c")
_READ_BYTES = 256 << 20  # as much as SmolLM2's weights, so that a large cache helps as it would help them
_PATTERNS = [(runs, ahead) for runs in (1, 3, 7, 13) for ahead in (0, 1024, 4096)]
_REPEATS = 2_000_000  # about 10 ms
_TRIES = 20


class Peaks(NamedTuple):
    """Bytes or operations a second, where a multiply-add is two. Zero stands for no such instruction."""

    read: float
    float32: float
    bfloat16: float
    int16: float
    int8: float
    complete: bool  # otherwise the processor has faster units, such as AMX


def multiplies_bfloat16() -> bool:
    """Elsewhere, a peer that computes in it is several times slower than in float32."""
    return bool({"avx512_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split()))


def measure_peaks() -> Peaks:
    """Each is the best of many short tries, since whatever disturbs a try can only slow it."""
    library = ctypes.CDLL(str(build_library([SOURCE], [])))
    with ThreadPoolExecutor(CORES) as pool:

        def rate(task: Callable[[int], int]) -> float:
            began = time.perf_counter()
            return sum(pool.map(task, range(CORES))) / (time.perf_counter() - began)

        def multiplying(name: str) -> float:
            if not (loop := getattr(library, name, None)):
                return 0
            loop.argtypes, loop.restype = [ctypes.c_int64], ctypes.c_int64
            return 2 * max(rate(lambda _: loop(_REPEATS)) for _ in range(_TRIES))

        memory, share = _filled(_READ_BYTES), _READ_BYTES // CORES // 64 * 64
        library.read_all.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 3]
        library.read_all.restype = ctypes.c_int64

        def read(pattern: tuple[int, int], core: int) -> int:
            return int(library.read_all(memory.ctypes.data + core * share, share, *pattern))

        return Peaks(
            max(rate(partial(read, pattern)) for pattern in _PATTERNS * 4),
            multiplying("float32"),
            multiplying("bfloat16"),
            multiplying("int16"),
            multiplying("int8"),
            not library.has_unmeasured_units(),
        )


def _filled(size: int) -> np.ndarray:
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint32)
    memory[:] = np.arange(len(memory), dtype=np.uint32)  # a host may merge pages that are equal
    return memory
