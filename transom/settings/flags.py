"""Reads sizes, token counts and ranges as people type them in flags."""

import re
from collections.abc import Iterator
from itertools import cycle, pairwise

from transom.errors import SetupError


def parse_size(flag: str, text: str) -> int:
    import bitmath  # here, since most processes read no size

    # It would also take signs, inf and bits, and it reads some letters by their case.
    if not re.fullmatch(r"\s*\d+(\.\d+)?\s*([kmgt]i?)?b?\s*", text.lower()):
        raise SetupError(f"{flag} must be a size such as 512MiB or 40GiB, not {text!r}")
    return int(bitmath.parse_string(text.strip().upper().replace("I", "i"), bitmath.SI, strict=False).bytes)


def parse_tokens(flag: str, text: str) -> int:
    if not (parts := re.fullmatch(r"\s*(\d{1,10})\s*([km]?)\s*", text.lower())):
        raise SetupError(f"{flag} takes token counts such as 4096, 64K or 1M, not {text!r}")
    return int(parts[1]) * {"": 1, "k": 1 << 10, "m": 1 << 20}[parts[2]]


def parse_bucket(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    low, dash, high = text.partition("-")
    least = parse_tokens("--bucket", low) if low.strip() else 0
    most = parse_tokens("--bucket", high) if high.strip() else 1 << 62
    if not dash or least >= most:
        raise SetupError(f"--bucket must be a rising range such as 64K-256K, not {text!r}")
    return least, most


def deal_buckets(edges: str | None) -> Iterator[str]:
    """The --bucket of one prefill worker after another, from the lengths at which buckets meet."""
    lengths = sorted({parse_tokens("--buckets", edge) for edge in edges.split(",")} - {0}) if edges else []
    return cycle(f"{low}-{high}" for low, high in pairwise([0, *lengths, ""]))


def require_at_least(settings: object, least: float, *names: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) is not None and not value >= least:
            raise SetupError(f"--{name.replace('_', '-')} must be at least {least}, not {value}")
