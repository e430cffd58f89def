"""Reads request traces: one JSON object per conversation, or Mooncake's one per request."""

import gzip
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from transom.errors import SetupError
from transom.text import decode_text

_MOST_BYTES = 1 << 30
_MOST_TOKENS = 1 << 24
_MOST_SECONDS = 1e11
_MOONCAKE_BLOCK_SIZE = 512
_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True, slots=True)
class Turn:
    length: int
    output: int
    blocks: NDArray[np.uint64]  # equal ids stand for equal tokens; what lies beyond them is unique
    block_size: int
    pause: float = 0.0  # after the answer to the turn before


@dataclass(frozen=True, slots=True)
class Session:
    start: float
    turns: list[Turn]


class _BadRecord(Exception):
    def __init__(self, record: object, problem: str) -> None:
        super().__init__(problem)
        self.record = record


def read_trace(paths: Sequence[Path]) -> list[Session]:
    """Each path is a file, gzipped or not, or a folder of them."""
    reader = _Reader()
    sessions = [session for path in paths for file in _files(path) for session in reader.read(file)]
    if not sessions:
        raise SetupError(f"there are no requests in {', '.join(map(str, paths))}")
    timed = [session for session in sessions if session.start >= 0]
    first = min((session.start for session in timed), default=0.0)
    return sorted((Session(max(0.0, s.start - first), s.turns) for s in sessions), key=lambda s: s.start)


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [
        file
        for file in sorted(path.iterdir())
        if file.name.lower().removesuffix(".gz").endswith(_SUFFIXES) and not file.name.startswith(".")
    ]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = (gzip.open(file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(_MOST_BYTES + 1)  # noqa: SIM115
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    if len(raw) > _MOST_BYTES:
        raise SetupError(f"{path} holds over {_MOST_BYTES >> 30} GiB; split it")
    return decode_text(raw)


class _Reader:
    def __init__(self) -> None:
        self._ids = count()
        self._shared_ids = self._new_scope()

    def _new_scope(self) -> dict[Hashable, int]:
        return defaultdict(self._ids.__next__)

    def read(self, path: Path) -> Iterator[Session]:
        text, decoder, end = _read_text(path), json.JSONDecoder(), 0
        while (start := _skip_space(text, end)) < len(text):
            try:
                value, end = decoder.raw_decode(text, start)
                yield from self._sessions(value)
            except json.JSONDecodeError as error:
                where = f"{path}, line {error.lineno}, column {error.colno}"
                if (began := _line_of(text, start)) < error.lineno:
                    where += f", in the record that begins on line {began}"
                raise SetupError(f"{where}: not valid JSON ({error.msg})") from None
            except (RecursionError, ValueError):
                problem = "the record nests too deeply or has too long a number"
                raise SetupError(f"{path}, line {_line_of(text, start)}: {problem}") from None
            except _BadRecord as error:
                offset = _offset_of(error.record, text, start)
                column = offset - text.rfind("\n", 0, offset)
                raise SetupError(f"{path}, line {_line_of(text, offset)}, column {column}: {error}") from None

    def _sessions(self, value: object) -> Iterator[Session]:
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict) or not {"requests", "input_length", "hash_ids"} & record.keys():
                problem = "expected a conversation with 'requests', or a request with 'input_length'"
                raise _BadRecord(record, problem)
            size = int(_number(record, "block_size", 1, _MOST_TOKENS, default=0))
            if "requests" not in record:
                start = _number(record, "timestamp", 0, 1000 * _MOST_SECONDS) / 1000
                names = "input_length", "output_length"
                yield Session(start, [_turn(record, names, size or _MOONCAKE_BLOCK_SIZE, self._shared_ids)])
                continue
            ids = self._shared_ids if record.get("hash_id_scope") == "global" else self._new_scope()
            if turns := [_turn(r, ("in", "out"), size or 64, ids) for r in _requests(record)]:
                yield Session(-1, turns)  # a conversation's times are its own


def _requests(parent: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A sub-agent's requests run where it was called, since its caller waits for it."""
    requests = parent["requests"]
    if not isinstance(requests, list) or not all(isinstance(request, dict) for request in requests):
        raise _BadRecord(parent, "'requests' must be a list of objects")
    for request in requests:
        yield from _requests(request) if "requests" in request else [request]


def _turn(record: dict[str, Any], names: tuple[str, str], block_size: int, ids: dict[Hashable, int]) -> Turn:
    length = int(_number(record, names[0], 1, _MOST_TOKENS))
    output = max(1, int(_number(record, names[1], 0, _MOST_TOKENS)))
    hashes = record.get("hash_ids")
    if not isinstance(hashes, list) or not set(map(type, hashes)) <= {int, float, str}:
        raise _BadRecord(record, "'hash_ids' must be a list of numbers")
    if hashes and not length // block_size <= len(hashes) <= -(-length // block_size):
        problem = f"{len(hashes)} 'hash_ids' do not fit {length} tokens in blocks of {block_size}"
        raise _BadRecord(record, f"{problem}; give the true size as 'block_size'")
    blocks = np.fromiter(map(ids.__getitem__, hashes), np.uint64, len(hashes))
    return Turn(
        length, output, blocks, block_size, _number(record, "think_time", 0, _MOST_SECONDS, default=0)
    )


def _number(
    record: dict[str, Any], name: str, least: float, most: float, default: float | None = None
) -> float:
    if (value := record.get(name)) is None:
        if default is None:
            raise _BadRecord(record, f"'{name}' is missing")
        return default
    if type(value) not in (int, float) or not least <= value <= most:
        raise _BadRecord(record, f"'{name}' must be a number from {least} to {most:.0f}, not {value!r:.40}")
    return float(value)


def _skip_space(text: str, offset: int) -> int:
    found = _SPACE.match(text, offset)
    return found.end() if found else offset


def _line_of(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def _offset_of(record: object, text: str, start: int) -> int:
    """Parse again with the slow scanner, which can say where each object begins."""
    decoder: Any = json.JSONDecoder()
    parse_object, offsets = decoder.parse_object, []

    def note_offset(position: tuple[str, int], *options: object) -> object:
        found, end = parse_object(position, *options)
        if found == record:
            offsets.append(position[1] - 1)
        return found, end

    decoder.parse_object = note_offset
    try:
        py_make_scanner(decoder)(text, start)
    except RecursionError:
        return start
    return offsets[0] if offsets else start
