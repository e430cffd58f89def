from functools import cache

from transom.kernels.cpu import backend, build, library, packed, panels
from transom.kernels.cpu.backend import CpuKernels


def cpu_kernels_built_with(flags, monkeypatch, **options):
    library.common_library()  # there is one thread pool for all builds
    monkeypatch.setattr(build, "_FLAGS", [*build._FLAGS, *flags])
    for name in (
        "token_library",
        "variant_library",
        "int8_library",
        "int16_library",
        "sample_library",
        "kv_library",
    ):
        afresh = cache(getattr(library, name).__wrapped__)
        for module in (backend, packed, panels):
            if hasattr(module, name):
                monkeypatch.setattr(module, name, afresh)
    return CpuKernels(threads=2, **options)
