"""What became of each request, and the figures that follow."""

from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from transom_cli.bench.workload import Workload

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
Summary = dict[str, Any]


@dataclass(slots=True)
class Outcome:
    """Times are seconds from the start of the run."""

    sent_at: float
    prompt_tokens: int
    output_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not say
    report: dict[str, Any] = field(default_factory=dict)  # Transom's kv_report
    arrivals: "array[float]" = field(default_factory=lambda: array("d"))  # of each piece of the answer
    error: str | None = None

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent_at

    @property
    def mean_itl(self) -> float:
        return (self.arrivals[-1] - self.arrivals[0]) / max(1, self.output_tokens - 1)


def measured(outcomes: Iterable[Outcome], workload: Workload) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome.sent_at >= workload.measured_from]


def summarise(outcomes: Iterable[Outcome], workload: Workload, ended_at: float) -> Summary:
    """A steady run counts the requests sent in its time, however late they end. Others last until the end."""
    settings, counted = workload.settings, measured(outcomes, workload)
    served = [outcome for outcome in counted if outcome.error is None]
    if workload.measured_from:
        ended_at = min(ended_at, workload.ends_at)
    seconds = max(ended_at - workload.measured_from, 1e-9)
    good = sum(o.ttft <= settings.ttft_limit and o.mean_itl <= settings.itl_limit for o in served)
    prompt_tokens = sum(outcome.prompt_tokens for outcome in served)
    predictions = [o.report.get("predicted_tokens") == o.cached_tokens for o in served if o.report]

    def share_of_prompts(counts: list[int | None]) -> float | None:
        known = [tokens for tokens in counts if tokens is not None]
        return sum(known) / prompt_tokens if known else None

    return {
        "seconds": seconds,
        "requests": len(counted),
        "failed": len(counted) - len(served),
        "errors": dict(Counter(outcome.error for outcome in counted if outcome.error).most_common(5)),
        "requests_per_second": len(served) / seconds,
        "goodput_per_second": good / seconds,
        "input_tokens_per_second": prompt_tokens / seconds,
        "output_tokens_per_second": sum(outcome.output_tokens for outcome in served) / seconds,
        "hit_rate": share_of_prompts([outcome.cached_tokens for outcome in served]),
        **{
            f"{name}_rate": share_of_prompts([outcome.report.get(f"{name}_tokens") for outcome in served])
            for name in ("device", "host", "store", "borrowed", "rebuilt", "window_lost")
        },
        "predicted_exactly": sum(predictions) / len(predictions) if predictions else None,
        "ttft_seconds": percentiles([outcome.ttft for outcome in served]),
        "itl_seconds": percentiles(gaps(served)),
    }


def gaps(outcomes: Iterable[Outcome]) -> Any:
    return np.concatenate([[], *(np.diff(outcome.arrivals) for outcome in outcomes)])


def percentiles(values: Any) -> dict[str, float] | None:
    if not len(values):
        return None
    return dict(zip(PERCENTILES, np.percentile(values, list(PERCENTILES.values())).tolist(), strict=True))
