"""Whether a checkpoint has towers that can be loaded. Exports for text keep the config, or quantise them."""

import json
import re
from dataclasses import replace
from pathlib import Path

from transom.checkpoint.files import PLAIN_TYPES, tower_files
from transom.checkpoint.spec import ModelSpec

_MOST_HEADER_BYTES = 100_000_000  # as in safetensors


def without_unusable_towers(folder: Path, spec: ModelSpec) -> ModelSpec:
    if not spec.media_kinds:
        return spec
    try:
        types = {kind for path in tower_files(folder, spec) for kind in _types_in(path, spec.tower_tensors)}
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return spec  # a file may be yet to come, and a damaged one is reported by whoever loads it
    is_usable = types and types <= {*PLAIN_TYPES, "I64"}  # older exports store their positions
    return spec if is_usable else replace(spec, media_kinds=frozenset())


def _types_in(path: Path, pattern: str) -> list[str]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        tensors = json.loads(file.read(min(size, _MOST_HEADER_BYTES)))
    return [tensor["dtype"] for name, tensor in tensors.items() if re.fullmatch(pattern, name)]
