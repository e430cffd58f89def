"""Whether a checkpoint has the towers that its config describes. Text-only exports often keep the config."""

import json
import re
from dataclasses import replace
from pathlib import Path

from transom.checkpoint.files import tower_files
from transom.checkpoint.spec import ModelSpec

_MOST_HEADER_BYTES = 100_000_000  # as in safetensors


def without_absent_towers(folder: Path, spec: ModelSpec) -> ModelSpec:
    if spec.media_kinds and not any(
        _may_hold(path, spec.tower_tensors) for path in tower_files(folder, spec)
    ):
        return replace(spec, media_kinds=frozenset())
    return spec


def _may_hold(path: Path, pattern: str) -> bool:
    """A file may be yet to come, and a damaged one is reported by whoever loads it."""
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            names = json.loads(file.read(min(size, _MOST_HEADER_BYTES)))
        return any(re.fullmatch(pattern, name) for name in names)
    except (OSError, ValueError, TypeError):
        return True
