"""Compiles the C kernels for this machine, once, and loads them."""

import ctypes
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from transom.errors import SetupError
from transom.paths import cache_folder

_SOURCES = Path(__file__).parent
_NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_FLAGS = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC", "-pthread", _NATIVE]
_COMPILE_SECONDS = 300


def find_compiler() -> list[str] | None:
    """`sysconfig` names the compiler that built Python, which may be absent. Triton's search lacks zig."""
    if named := os.environ.get("CC"):
        return shlex.split(named)
    if found := shutil.which("cc") or shutil.which("gcc") or shutil.which("clang"):
        return [found]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    return None


def load_library(
    sources: Sequence[str], flags: Sequence[str], *, shared_symbols: bool = False
) -> ctypes.CDLL:
    library = build_library([_SOURCES / name for name in sources], flags)
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL if shared_symbols else ctypes.RTLD_LOCAL)


def build_library(sources: Sequence[Path], flags: Sequence[str]) -> Path:
    command = [*(find_compiler() or ["cc"]), *_FLAGS, *flags]
    digest = hashlib.sha256(repr((command, _processor())).encode())
    for path in [*sorted(_SOURCES.glob("*.h")), *sources]:
        digest.update(path.read_bytes())
    library = cache_folder("kernels") / f"{digest.hexdigest()[:32]}.so"
    if not library.exists():
        # Workers start together, so each builds aside and renames.
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name)
            _compile([*command, *map(str, sources), "-lm", "-o", str(built)])
            built.replace(library)
    return library


def _compile(command: list[str]) -> None:
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"cannot run the C compiler (set CC to choose another): {error}") from error
    if result.returncode:
        raise SetupError(
            f"{command[0]} failed on the CPU kernels (set CC to choose another):\n{result.stderr}"
        )


@cache
def _processor() -> list[str]:
    """The instruction sets, since a cache folder may be shared between unlike machines."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return [line for line in lines if line.startswith(("flags", "Features"))][:1]
