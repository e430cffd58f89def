"""Sweeps tile sizes on this machine's GPU, at the shapes of one tp-8 rank of MiMo-V2.5."""

import argparse
import os
import sys
import time
from contextlib import closing
from pathlib import Path

from benchmarks.gpu.tiles.worker import EXIT_SECONDS, CallError, OutOfTimeError, Worker

DEFAULT_SECONDS, LEAST_SECONDS = 350, 30


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.tiles", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for tiles.jsonl and tiles.toml")
    parser.add_argument("--toy", action="store_true", help="run toy shapes without a GPU, and time nothing")
    parser.add_argument("--seconds", type=float, default=DEFAULT_SECONDS, help="end within this long")
    options = parser.parse_args()
    if not LEAST_SECONDS <= options.seconds <= 86400:
        parser.error(f"--seconds must be from {LEAST_SECONDS} to 86400")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out cannot be a folder: {error}")
    until = time.monotonic() + options.seconds - EXIT_SECONDS
    os.environ.pop("TRITON_INTERPRET", None)  # only a toy sweep's timer interprets

    # Importing PyTorch can take long, so it counts against the time.
    from benchmarks.gpu.tiles.results import Results
    from benchmarks.gpu.tiles.suites import mimo_suite, toy_suite
    from benchmarks.gpu.tiles.sweep import CALL_SECONDS, Sweep
    from benchmarks.gpu.tiles.timing import describe

    with closing(Worker(TRITON_INTERPRET="1") if options.toy else Worker()) as timer:
        try:
            machine = timer.call(describe, seconds=CALL_SECONDS, until=until)
        except (CallError, OutOfTimeError) as error:
            sys.exit(f"cannot start: {str(error) or 'out of time'}")
        bandwidth = "nothing is timed" if options.toy else f"copies {machine.bandwidth / 1e9:.0f} GB/s"
        print(f"{machine.name}; {bandwidth}", flush=True)
        results = Results(options.out, machine, options.toy)
        Sweep(toy_suite() if options.toy else mimo_suite(), machine.card, timer, results, until).run()
        print(*results.summary(), sep="\n")
        if not options.toy:
            print(f"To serve with the winners, set TRANSOM_TILES={results.tables_path.resolve()}")
        for failure in results.failures:
            print(f"FAILED: {failure}", file=sys.stderr)
    return int(bool(results.failures))


if __name__ == "__main__":
    sys.exit(main())
