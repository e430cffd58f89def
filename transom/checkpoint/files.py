"""Which of a folder's files hold the weights, and a digest of them."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from transom.checkpoint.spec import ModelSpec, read_json
from transom.errors import SetupError
from transom.paths import cache_folder

WEIGHT_INDEX, SINGLE_WEIGHT_FILE = "model.safetensors.index.json", "model.safetensors"
MTP_FILE = "model_mtp.safetensors"  # an index need not list it
PLAIN_TYPES = ("F32", "BF16", "F16")  # in safetensors' words
BPE_FILES = ("vocab.json", "merges.txt")  # what older models have in place of tokenizer.json


def weight_files(folder: Path) -> list[Path]:
    paths = set(_files_holding(folder, ".*"))
    return sorted(paths | {folder / MTP_FILE} if (folder / MTP_FILE).exists() else paths)


def tower_files(folder: Path, spec: ModelSpec) -> list[Path]:
    return _files_holding(folder, spec.tower_tensors)


def _files_holding(folder: Path, pattern: str) -> list[Path]:
    names = [SINGLE_WEIGHT_FILE]
    if (folder / WEIGHT_INDEX).exists() and not (folder / SINGLE_WEIGHT_FILE).exists():
        places, wanted = read_json(folder / WEIGHT_INDEX).get("weight_map", {}), re.compile(pattern)
        names = sorted({file for tensor, file in places.items() if wanted.fullmatch(tensor)})
    if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
        raise SetupError(f"{WEIGHT_INDEX} names {outside[0]!r}, which is outside the model's folder")
    return [folder / name for name in names]


def weights_digest(folder: Path) -> str:
    """Names the weights by their whole content, so that KV never passes between two fine-tunes."""
    with ThreadPoolExecutor(8) as threads:
        return hashlib.sha256("".join(threads.map(_file_digest, weight_files(folder))).encode()).hexdigest()[
            :32
        ]


def _file_digest(path: Path) -> str:
    path = path.resolve()
    if path.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", path.name):
        return path.name  # the hub's cache names a file by its SHA-256
    stat = path.stat()
    version = repr((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    note = cache_folder("digests") / hashlib.sha256(version.encode()).hexdigest()
    if note.exists() and len(digest := note.read_text()) == 64:
        return digest
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):
        note.write_text(digest)
    return digest
