"""Gathers what the stages need beyond a PyTorch image, for a GPU box that has no network.

Run `python -m benchmarks.gpu.packages` beforehand, and take the folder that it names along.
"""

import argparse
import lzma
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
MOST_BYTES = 56 << 20  # so that it and the checkout are within 64 MiB
_ON_THE_BOX = {"huggingface-hub", "numpy", "safetensors", "tokenizers", "torch", "triton"}
_UNUSED = {"kubernetes", "matplotlib"}
_FILTERS = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 64 << 20}]
_PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 36))]


def gather(python: str, cuda: int) -> None:
    wanted = {re.split(r"[<=>]", line)[0] for line in _project()["dependencies"]} - _ON_THE_BOX - _UNUSED
    with tempfile.TemporaryDirectory() as name:
        site = Path(name)
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--only-binary=:all:"]
        pip += [f"--target={site}", f"--python-version={python}", f"--constraint={ROOT / 'constraints.txt'}"]
        pip += [f"--platform={tag}" for tag in _PLATFORMS]
        subprocess.run([*pip, *sorted(wanted - {"nixl"})], check=True)
        # NIXL asks for PyTorch.
        subprocess.run([*pip, "--upgrade", "--no-deps", "nixl", f"nixl-cu{cuda}"], check=True)
        _prune_nixl(site, f"nixl_cu{cuda}")
        (path := _archive(python, "x86_64")).parent.mkdir(exist_ok=True)
        for earlier in path.parent.glob("*.tar.*"):  # two would not fit
            earlier.unlink()
        unfinished = path.with_suffix(".part")
        with lzma.open(unfinished, "w", filters=_FILTERS) as file, tarfile.open(None, "w", file) as archive:
            archive.add(site, ".")
    if (size := unfinished.stat().st_size) > MOST_BYTES:
        unfinished.unlink()
        sys.exit(f"the packages take {size / 2**20:.1f} MiB, and only {MOST_BYTES >> 20} fit")
    print(f"{unfinished.replace(path).parent}: {size / 2**20:.1f} MiB")


def unpack(site: Path) -> None:
    """The packages that were gathered for this Python, if any, and the version that the services look up."""
    if (path := _archive(sysconfig.get_python_version(), platform.machine())).exists():
        with tarfile.open(path) as archive:
            archive.extractall(site, filter="data")
    version = _project()["version"]
    (installed := site / f"transom-{version}.dist-info").mkdir()
    (installed / "METADATA").write_text(f"Metadata-Version: 2.1\nName: transom\nVersion: {version}\n")


def _prune_nixl(site: Path, package: str) -> None:
    """Keeps the bindings, UCX with its transports within a machine, and every library that those name."""
    binaries = {path for path in site.glob("**/*.so*") if "nixl" in path.relative_to(site).parts[0]}
    roots = [f"{package}/*.so", "**/libplugin_UCX.so", "**/libuc[mt]_cuda.so*", "**/libuct_cma.so*"]
    kept = _with_needs((path for pattern in roots for path in site.glob(pattern)), binaries)
    for path in [*(binaries - kept), *site.glob(f"{package}.scripts/*")]:
        path.unlink()


def _with_needs(roots: Iterable[Path], libraries: set[Path]) -> set[Path]:
    """A binary spells out the file name of each library that it links."""
    kept = set(roots)
    unread = list(kept)
    while unread:
        content = unread.pop().read_bytes()
        needed = {path for path in libraries - kept if path.name.encode() + b"\0" in content}
        kept |= needed
        unread += needed
    return kept


def _archive(python: str, processor: str) -> Path:
    return ROOT / ".gpu-packages" / f"python{python}-{processor}.tar.xz"


def _project() -> dict[str, Any]:
    project: dict[str, Any] = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return project


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the box's Python")
    parser.add_argument("--cuda", type=int, choices=(12, 13), default=13, help="that of the box's PyTorch")
    try:
        gather(**vars(parser.parse_args()))
    except subprocess.CalledProcessError:
        sys.exit("pip could not fetch the packages, for the reason above")
