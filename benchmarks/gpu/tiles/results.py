"""Keeps a sweep's results in a folder as they come, and decides the winners."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu.tiles.timing import Machine, Timing
from transom.kernels.triton.tables import AnyTiling, Tables

MARGIN = 0.97  # a smaller gain may be noise


class Candidate(NamedTuple):
    entry: str
    tiling: AnyTiling


class Results:
    def __init__(self, folder: Path, machine: Machine, toy: bool) -> None:
        self._lines, self.tables_path = folder / "tiles.jsonl", folder / "tiles.toml"
        self._machine, self._toy, self._in_force = machine, toy, machine.card.tables
        self._timings: dict[str, dict[AnyTiling, list[Timing]]] = defaultdict(dict)
        self._untuned: list[Timing] = []
        self._peers: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._flawed: set[Candidate] = set()
        self._dropped: Counter[str] = Counter()
        self.failures: list[str] = []
        bandwidth = {} if toy else {"copy_gb_per_second": round(machine.bandwidth / 1e9)}
        self._append("machine", name=machine.name, **bandwidth)
        self._write_tables()

    def is_in_force(self, candidate: Candidate) -> bool:
        return self._in_force[candidate.entry] == candidate.tiling

    def timed(self, candidate: Candidate | None, timings: list[Timing]) -> None:
        for timing in timings:
            self._append("kernel", **_identify(candidate), workload=timing.workload, **self._rates(timing))
        if candidate is None:
            self._untuned += timings
        else:
            self._timings[candidate.entry][candidate.tiling] = timings
            self._write_tables()

    def peer(self, workload: str, name: str, form: str, outcome: Timing | str) -> None:
        figures = {"refused": outcome} if isinstance(outcome, str) else self._rates(outcome)
        self._append("peer", name=name, form=form, workload=workload, **figures)
        self._peers[workload][name] += [] if isinstance(outcome, str) else [outcome.seconds]

    def flawed(self, candidate: Candidate, reason: str) -> None:
        """It compiled badly. An entry in force is timed even so, but any sound tiling that is faster wins."""
        self._append("flawed", **_identify(candidate), reason=reason)
        self._flawed.add(candidate)
        self._dropped[candidate.entry] += not self.is_in_force(candidate)

    def broken(self, candidate: Candidate, reason: str) -> None:
        self._append("broken", **_identify(candidate), reason=reason)
        self._dropped[candidate.entry] += 1
        if self.is_in_force(candidate):
            self.fail(f"{candidate.entry} as it is now: {reason}")
        else:
            print(f"dropped {candidate.entry} {tuple(candidate.tiling)}: {reason}", flush=True)

    def fail(self, reason: str) -> None:
        self._append("failure", reason=reason)
        self.failures.append(reason)

    def has_timed(self, entry: str) -> bool:
        return self._in_force[entry] in self._timings.get(entry, {})

    def winner(self, entry: str) -> AnyTiling:
        def cost(tiling: AnyTiling) -> float:
            candidate = Candidate(entry, tiling)
            favoured = self.is_in_force(candidate) and candidate not in self._flawed
            return self._total(entry, tiling) * (MARGIN if favoured else 1)

        return min(self._timings[entry], key=cost)

    def winners(self) -> Tables:
        tables = self._in_force
        for entry in () if self._toy else self._timings:
            tables = tables.with_entry(entry, self.winner(entry), self._machine.name)
        return tables

    def summary(self) -> Iterator[str]:
        for entry, timings in self._timings.items():
            best, current = self.winner(entry), self._in_force[entry]
            line = f"{entry}: {tuple(best)} of {len(timings)} run and {self._dropped[entry]} dropped"
            if self.has_timed(entry) and not self._toy:
                gain = self._total(entry, current) / self._total(entry, best)
                line += f", {gain:.2f} times as fast as {tuple(current)}"
            yield line
            yield from map(self._describe, timings[best])
        yield "without an entry:"
        yield from map(self._describe, self._untuned)

    def _total(self, entry: str, tiling: AnyTiling) -> float:
        return sum(timing.seconds for timing in self._timings[entry][tiling])

    def _describe(self, timing: Timing) -> str:
        def microseconds(times: list[float]) -> str:
            return "refused" if not times else "ran" if self._toy else f"{1e6 * min(times):.1f} us"

        cells = [microseconds([timing.seconds])]
        if rates := self._rates(timing):
            cells += [f"{rates['tflops']:.0f} TFLOP/s", f"{rates['bandwidth_share']:.0%} of bandwidth"]
        cells += [f"{name} {microseconds(times)}" for name, times in self._peers[timing.workload].items()]
        return f"  {timing.workload}: {', '.join(cells)}"

    def _rates(self, timing: Timing) -> dict[str, float]:
        rates = {
            "microseconds": round(1e6 * timing.seconds, 2),
            "tflops": round(timing.operations / timing.seconds / 1e12, 2),
            "bandwidth_share": round(timing.bytes_moved / timing.seconds / self._machine.bandwidth, 3),
        }
        return {} if self._toy else rates

    def _append(self, kind: str, **fields: object) -> None:
        with self._lines.open("a") as file:
            print(json.dumps({"kind": kind, "toy": self._toy, **fields}), file=file)

    def _write_tables(self) -> None:
        title = "A toy sweep wrote this, and timed nothing." if self._toy else "The winners of a sweep."
        unfinished = self.tables_path.with_suffix(".part")
        tables = self.winners().as_toml(self._machine.card.capability)
        unfinished.write_text(f"# {title} TRANSOM_TILES names a file like this one.\n{tables}", "utf-8")
        unfinished.replace(self.tables_path)


def _identify(candidate: Candidate | None) -> dict[str, object]:
    return {} if candidate is None else {"entry": candidate.entry, "tiling": candidate.tiling._asdict()}
