"""Reads and writes tile tables: those in `tables.toml`, and those that TRANSOM_TILES puts in their place."""

import json
import logging
import os
import re
import tomllib
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from transom.errors import SetupError
from transom.kernels.operands import SCALE_BLOCK

logger = logging.getLogger(__name__)

SHIPPED = Path(__file__).with_name("tables.toml")
# Rows of the smallest tensor-core product, and its least extent in every other dimension.
MIN_TILE = 16
MIN_FP8_CAPABILITY = 90
MAX_RESIDENT_WARPS = 32  # more would leave a thread under 64 registers
MAX_FILE_BYTES = 1 << 20


class Tiling(NamedTuple):
    rows: int  # (query token, head) pairs that share each load of KV
    keys: int  # keys in a tile
    warps: int
    stages: int  # depth of the load pipeline
    resident: int  # programs that fit on a multiprocessor at once


class AttentionTable(NamedTuple):
    prefill: Tiling
    window_prefill: Tiling  # a few tiles a program, so neighbours must hide each other's start and end
    decode: Tiling
    wide_decode: Tiling  # more rows than `decode` has: drafts times heads in a group


class ProductTiling(NamedTuple):
    tokens: int
    outputs: int  # in each of a program's two tiles of the weight
    warps: int
    stages: int
    resident: int


class ProductTable(NamedTuple):
    few: ProductTiling  # waits on memory, so it keeps as many bytes in flight as fit
    some: ProductTiling
    some_gated: ProductTiling
    many: ProductTiling


class Threshold(NamedTuple):
    prefix_keys: int  # that a group has in common
    requests: int  # in a group
    saved_mib: int  # of a layer's KV reads, by all of a step's groups together


class SharingTable(NamedTuple):
    least: Threshold  # below it, each request reads a shared prefix for itself


AnyTiling = Tiling | ProductTiling
_ATTENTION = AttentionTable, Tiling
_KINDS: dict[str, tuple[Any, Any]] = {
    "attention": _ATTENTION,
    "fp8_kv": _ATTENTION,
    "wide_heads": _ATTENTION,
    "widest_heads": _ATTENTION,
    "widest_fp8_kv": _ATTENTION,
    "products": (ProductTable, ProductTiling),
    "sharing": (SharingTable, Threshold),
}
_EXTENTS = (MIN_TILE, 32, 64, 128, 256)
_ALLOWED: dict[str, Container[int]] = {
    "rows": _EXTENTS,
    "keys": _EXTENTS,
    "tokens": _EXTENTS,
    "outputs": tuple(extent for extent in _EXTENTS if extent <= SCALE_BLOCK),
    "warps": (1, 2, 4, 8, 16),
    "stages": tuple(range(1, 9)),
    "resident": tuple(range(1, 9)),
    "prefix_keys": range(1, 1 << 24),
    "requests": range(2, 1 << 16),
    "saved_mib": range(1 << 14),
}


@dataclass(frozen=True, eq=False)  # hashed by identity, as part of a key that every launch looks up
class Tables:
    """One card's tables. An entry's name is such as `attention.prefill`."""

    attention: AttentionTable  # for heads up to MiMo's size
    fp8_kv: AttentionTable
    wide_heads: AttentionTable  # for Gemma's
    widest_heads: AttentionTable  # for Gemma 4's full layers
    widest_fp8_kv: AttentionTable
    products: ProductTable
    sharing: SharingTable
    timed_on: Mapping[str, str]  # by name; the entries that are missing were never timed

    def __getitem__(self, name: str) -> AnyTiling:
        kind, entry = name.split(".")
        tiling: AnyTiling = getattr(getattr(self, kind), entry)
        return tiling

    def with_entry(self, name: str, tiling: AnyTiling, timed_on: str | None = None) -> "Tables":
        kind, entry = name.split(".")
        timed = {other: on for other, on in {**self.timed_on, name: timed_on}.items() if on}
        return replace(self, timed_on=timed, **{kind: getattr(self, kind)._replace(**{entry: tiling})})

    def as_toml(self, capability: int) -> str:
        lines = []
        for kind in _KINDS:
            lines += ["", f"[[{kind}]]", f'cards = ["sm_{capability}"]']
            for entry, tiling in getattr(self, kind)._asdict().items():
                fields = tiling._asdict() | {"timed_on": self.timed_on.get(f"{kind}.{entry}", False)}
                cells = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items())
                lines.append(f"{entry} = {{ {', '.join(cells)} }}")
        return "\n".join(lines) + "\n"


class _Section(NamedTuple):
    table: Any
    timed_on: dict[str, str]


@cache
def tables_in_force(capability: int) -> Tables:
    path = os.environ.get("TRANSOM_TILES")
    tables = load_tables(capability, Path(path) if path else None)
    if path:
        timed_on = "; ".join(sorted(set(tables.timed_on.values())))
        logger.info("tile tables from %s, %s", path, f"timed on {timed_on}" if timed_on else "never timed")
    return tables


def load_tables(capability: int, path: Path | None = None) -> Tables:
    """Each table that the file at `path` has for this card replaces the shipped one."""
    shipped, card = _read(SHIPPED), f"sm_{capability}"
    chosen = _for_card(shipped, card)
    if path:
        own = _for_card(_read(path), card)
        if not own:
            raise SetupError(f"the tile tables in {path} are for other cards, and this one is {card}")
        chosen |= own
    timed_on = {name: on for section in chosen.values() for name, on in section.timed_on.items()}
    return Tables(timed_on=timed_on, **{kind: section.table for kind, section in chosen.items()})


def _for_card(sections: dict[tuple[str, str], _Section], card: str) -> dict[str, _Section]:
    found = {kind: sections.get((kind, card)) or sections.get((kind, "other")) for kind in _KINDS}
    return {kind: section for kind, section in found.items() if section}


def _read(path: Path) -> dict[tuple[str, str], _Section]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        _require(len(content) <= MAX_FILE_BYTES, f"the file is over {MAX_FILE_BYTES} bytes")
        sections = {}
        for kind, card, section in _parse(tomllib.loads(content.decode())):
            _require((kind, card) not in sections, f"there are two [[{kind}]] tables for {card}")
            sections[kind, card] = section
        return sections
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot use the tile tables in {path}: {error}") from error


def _parse(document: dict[str, Any]) -> Iterator[tuple[str, str, _Section]]:
    _require(document, "there are none")
    for kind, tables in document.items():
        _require(kind in _KINDS, f"{kind!r} is not one of {', '.join(_KINDS)}")
        _require(isinstance(tables, list), f"each {kind} table must start with [[{kind}]]")
        for fields in tables:
            _require_keys(fields, ("cards", *_KINDS[kind][0]._fields), f"[[{kind}]]")
            cards = fields["cards"]
            named = isinstance(cards, list) and all(re.fullmatch(r"sm_\d+|other", str(c)) for c in cards)
            _require(named and cards, f'{kind}.cards must be such as ["sm_90", "other"], not {cards!r}')
            for card in cards:
                yield kind, card, _parse_section(kind, fields, card)


def _parse_section(kind: str, fields: dict[str, Any], card: str) -> _Section:
    (table_type, tiling_type), tilings, timed = _KINDS[kind], [], {}
    for entry in table_type._fields:
        values, what = fields[entry], f"{kind}.{entry} for {card}"
        _require_keys(values, (*tiling_type._fields, "timed_on"), what)
        for field in tiling_type._fields:
            value, allowed = values[field], _ALLOWED[field]
            right = type(value) is int and value in allowed
            _require(right, f"{what}: {field} must be one of {allowed}, not {value!r}")
        warps = values.get("warps", 0) * values.get("resident", 0)
        _require(warps <= MAX_RESIDENT_WARPS, f"{what}: warps times resident is over {MAX_RESIDENT_WARPS}")
        if (timed_on := values["timed_on"]) is not False:
            _require(timed_on and isinstance(timed_on, str), f"{what}: timed_on must name a GPU, or be false")
            timed[f"{kind}.{entry}"] = timed_on
        tilings.append(tiling_type(*(values[field] for field in tiling_type._fields)))
    table = table_type(*tilings)
    if kind == "products":
        _check_products(table, card)
    return _Section(table, timed)


def _check_products(table: ProductTable, card: str) -> None:
    """An expert's two products share blocks of tokens, and the first quantises for the second."""
    what = f"products for {card}"
    _require(table.few.tokens == MIN_TILE, f"{what}: few must have {MIN_TILE} tokens")
    _require(table.some.tokens == table.some_gated.tokens, f"{what}: some and some_gated differ in tokens")
    if card == "other" or int(card.removeprefix("sm_")) >= MIN_FP8_CAPABILITY:
        right = table.some_gated.outputs == SCALE_BLOCK
        _require(right, f"{what}: some_gated must have {SCALE_BLOCK} outputs, which share an FP8 scale")


def _require_keys(fields: object, keys: tuple[str, ...], what: str) -> None:
    present = set(fields) if isinstance(fields, dict) else set()
    faults = [f"lacks {key}" for key in keys if key not in present]
    faults += [f"has the unknown field {key!r}" for key in sorted(present - set(keys))]
    _require(not faults, f"{what} {', '.join(faults)}")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
