"""Rows as a table of numbers. Most rows are used in many steps, so each is converted only once."""

from collections.abc import Sequence
from struct import Struct

import numpy as np
from numpy.typing import NDArray

from transom.wire.messages import Sampling
from transom.wire.work import FED_BACK, Row

DEVICE_FIELDS = 9  # the leading ones, which `Batch` has for each row
_INTEGERS = "slot start count first_window first_full_write first_provisional samples seed".split()  # noqa: SIM905
_COLUMNS = np.dtype(
    [
        *((name, np.int64) for name in _INTEGERS),
        ("temperature", np.float64),
        ("filters", np.float64, 3),
        *((name, np.int64) for name in ("drafts", "is_usual", "brings_tokens", "adjusts_logits")),
    ]
)
_LINE = Struct("8q4d4q")
assert _LINE.size == _COLUMNS.itemsize
_NO_SAMPLING = Sampling(0)

Numbers = NDArray[np.void]


def numbers_of(rows: Sequence[Row]) -> Numbers:
    return np.frombuffer(b"".join([row.numbers or _convert(row) for row in rows]), _COLUMNS)


def _convert(row: Row) -> bytes:
    option, is_fed_back = row.sampling or _NO_SAMPLING, row.tokens[0] == FED_BACK
    brings_pages = row.new_full_pages[1] or row.new_window_pages[1]
    is_usual = row.sampling is not None and option.logprobs is None and not (brings_pages or row.scoring)
    row.numbers = _LINE.pack(
        *(row.slot, FED_BACK if is_fed_back else row.start, len(row.tokens) + row.drafts),
        *(row.first_window_position, row.first_full_write, row.first_provisional, row.sampling is not None),
        *(option.seed, option.temperature, option.top_k, option.top_p, option.min_p),
        *(row.drafts, is_usual, bool(row.guesses) or not is_fed_back),
        bool(option.logit_bias or option.min_tokens) or option.has_penalty,
    )
    return row.numbers
