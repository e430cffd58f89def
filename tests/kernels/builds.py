from functools import cache

from transom.kernels.cpu import backend, build, library
from transom.kernels.cpu.backend import CpuKernels


def cpu_kernels_built_with(flags, monkeypatch):
    library.common_library()  # there is one thread pool for all builds
    monkeypatch.setattr(build, "_FLAGS", [*build._FLAGS, *flags])
    for name in ("token_library", "coded_library", "sample_library", "kv_library"):
        monkeypatch.setattr(backend, name, cache(getattr(library, name).__wrapped__))
    return CpuKernels(threads=2)
