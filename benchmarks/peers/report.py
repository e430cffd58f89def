"""The results, as Markdown tables."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.peers.machine import Peaks
from benchmarks.peers.race import Race, Record
from benchmarks.peers.workloads import GREEDY, WORKLOADS

NEAR_THE_LIMIT = 0.9  # which also meets a target in 16 bits
_UNJUDGED = ("transom-undrafted", "transom-int8-bf16")  # a column's target allows one flag


def _table(*rows: Iterable[str]) -> str:
    head, *body = (list(row) for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body)) + "\n"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _spread(values: Sequence[float]) -> str:
    ends = f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
    return _number(statistics.median(values)) + ends if values else ""


def _median(record: Record) -> float:
    return statistics.median(record.rates)


def machine(rounds: Sequence[Peaks]) -> str:
    names = ["Read, GB/s", "float32, GFLOP/s", "bfloat16, GFLOP/s", "int16, GOP/s", "int8, GOP/s"]
    columns = [[peaks[column] / 1e9 for peaks in rounds] for column in range(len(names))]
    table = _table(names, [_spread(column) if any(column) else "none" for column in columns])
    return table if rounds[0].complete else f"{table}\nIt has faster units too, so no limit is given.\n"


def details(race: Race, work: str) -> str:
    """Every entrant, with how many of its answers are the first entrant's."""
    records = [record for record in race.records if record.work == work]
    rows = [[f"{work}: server", "Bits", WORKLOADS[work].unit, "Repeated 4-grams", "Same answers", "Note"]]
    for record in records:
        pairs = list(zip(record.answers, records[0].answers, strict=False))
        compared = pairs and WORKLOADS[work].sampling == GREEDY
        same = f"{sum(ours == theirs for ours, theirs in pairs)} of {len(pairs)}" if compared else ""
        repeats = f"{race.repeats(record.answers):.0%}" if record.answers else ""
        entrant = record.entrant
        rows.append([str(entrant), str(entrant.bits), _spread(record.rates), repeats, same, record.out])
    return _table(*rows)


def targets(records: Sequence[Record], limits: Mapping[tuple[str, int], float]) -> str:
    """Each of Transom's modes against the best peer that ran every round with weights of that size."""
    finished = [record for record in records if not record.out]
    rows = [["Work", "Bits", "Transom", "Rate", "Best peer", "Its rate", "Ratio", "Target", "Limit", "Met"]]
    for work in dict.fromkeys(record.work for record in records):
        for bits, target in WORKLOADS[work].targets.items():
            cell = [record for record in finished if (record.work, record.entrant.bits) == (work, bits)]
            peer = max((record for record in cell if record.entrant.is_peer), key=_median, default=None)
            for ours in (record for record in cell if not record.entrant.is_peer):
                judged = _judged(ours, peer, target, limits.get((work, bits)))
                if any(other.failed and other.work == work and other.entrant.is_peer for other in records):
                    judged[-1] = "unknown, as a peer failed"
                rows.append(
                    [work, str(bits), ours.entrant.settings or "float32", _spread(ours.rates), *judged]
                )
    return _table(*rows)


def _judged(ours: Record, peer: Record | None, target: float, limit: float | None) -> list[str]:
    ratio = _median(ours) / _median(peer) if peer else 0
    share = _median(ours) / limit if limit else 0
    if ours.entrant.server in _UNJUDGED:
        met = ""
    elif ratio >= target:
        met = "yes"
    elif ours.entrant.bits == 16 and share >= NEAR_THE_LIMIT:
        met = "yes, by the limit"
    else:
        met = "no" if peer else ""
    against = [str(peer.entrant), _spread(peer.rates), f"{ratio:.2f}"] if peer else ["none", "", ""]
    return [*against, f"{target:g}", f"{share:.0%} of {_number(limit)}" if limit else "", met]
