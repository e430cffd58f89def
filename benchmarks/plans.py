"""What the benchmarks that run plans have in common."""

import os
from argparse import ArgumentParser
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import TypeVar

from transom.settings.engine import SchedulingConfig
from transom_cli.bench.summary import Summary
from transom_cli.bench.traces import Session, read_trace

Run = TypeVar("Run")


@cache
def sessions_of(trace: Path) -> list[Session]:
    return read_trace([trace])


def add_common_options(parser: ArgumentParser) -> None:
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--page-size", type=int, default=SchedulingConfig.page_size, help="larger is quicker")


def run_all(simulate: Callable[[Run], Summary], runs: Sequence[Run], processes: int) -> Iterator[Summary]:
    if processes == 1:
        yield from map(simulate, runs)
        return
    with ProcessPoolExecutor(processes) as pool:
        yield from pool.map(simulate, runs)


def print_row(cells: Sequence[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heads(heads: Sequence[str]) -> None:
    print_row(heads)
    print_row(["--:"] * len(heads))


def print_table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print_heads(heads)
    for cells in rows:
        print_row(cells)
    print()
