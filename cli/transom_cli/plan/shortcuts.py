"""Saves work that a fleet repeats in every process and at every turn. No result changes."""

import gc
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from transom.kv.keys import TOKEN_BYTES, page_keys

_RUN_PAGES, _REMEMBERED_RUNS = 32, 1 << 15


class RememberedKeys:
    """`page_keys` for text without media, which hashes a run of pages only the first time."""

    def __init__(self) -> None:
        self._runs: OrderedDict[tuple[bytes, int], list[bytes]] = OrderedDict()

    def __call__(self, parent: bytes, tokens: bytes, page_size: int, *_media: object) -> list[bytes]:
        runs, run_bytes, keys = self._runs, _RUN_PAGES * page_size * TOKEN_BYTES, list[bytes]()
        whole = len(tokens) - len(tokens) % run_bytes
        for start in range(0, whole, run_bytes):
            text = tokens[start : start + run_bytes]
            name = parent, hash(text)
            runs[name] = run = runs.pop(name, None) or page_keys(parent, text, page_size)
            keys += run
            parent = run[-1]
        while len(runs) > _REMEMBERED_RUNS:
            runs.popitem(last=False)
        return keys + page_keys(parent, tokens[whole:], page_size)


@contextmanager
def shortcuts() -> Iterator[None]:
    keys, thresholds = RememberedKeys(), gc.get_threshold()
    gc.set_threshold(100_000)  # the collector would walk every cached page again and again
    try:
        with (
            patch("transom.scheduler.request.page_keys", keys),
            patch("transom_router.fleet.placement.page_keys", keys),
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)
