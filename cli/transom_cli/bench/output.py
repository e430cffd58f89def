"""Shows a run: its progress, then its figures as a table, as JSON and as a plot."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from transom.errors import SetupError
from transom_cli.bench.settings import OutputSettings
from transom_cli.bench.summary import Outcome, Summary, gaps
from transom_cli.bench.workload import Workload

_LOG_SECONDS = 10


@contextmanager
def progress_bar(workload: Workload) -> Iterator[Callable[[int, float], None]]:
    """Yields a function to call with the requests ended and the run's time. A log gets occasional lines."""
    console, size, logged_at = Console(stderr=True), workload.size, time.monotonic()
    columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("0 requests", total=1)

        def update(ended: int, now: float) -> None:
            nonlocal logged_at
            done = min(1.0, ended / size if size else now / workload.ends_at)
            bar.update(task, completed=done, description=f"{ended} requests")
            if bar.disable and time.monotonic() - logged_at > _LOG_SECONDS:
                logged_at = time.monotonic()
                console.print(f"{done:.0%}, {ended} requests", highlight=False)

        yield update


def publish(
    title: str, summary: Summary, rows: dict[str, str], outcomes: Sequence[Outcome], settings: OutputSettings
) -> None:
    """`rows` go below the usual ones."""
    if str(settings.json) == "-":
        print(json.dumps(summary, indent=2))
    else:
        table = _rows(summary) | rows
        print(title, *(f"{name:{max(map(len, table))}}  {text}" for name, text in table.items()), sep="\n")
        for error, times in summary["errors"].items():
            print(f"{times} failed: {error!r}")
    try:
        if settings.json and str(settings.json) != "-":
            settings.json.write_text(json.dumps(summary, indent=2) + "\n")
        if settings.plot:
            _plot(title, [outcome for outcome in outcomes if outcome.error is None], settings.plot)
    except OSError as error:
        raise SetupError(f"cannot write the results: {error}") from error


def _rows(summary: Summary) -> dict[str, str]:
    def spread(figures: dict[str, float] | None, factor: int, digits: int) -> str:
        return "  ".join(f"{name} {value * factor:.{digits}f}" for name, value in (figures or {}).items())

    load, hit_rate = summary["load"], summary["hit_rate"]
    limits = f"first token within {load['ttft_limit']:g} s, then {load['itl_limit'] * 1000:g} ms each"
    rows = {
        "Requests": f"{summary['requests']} in {summary['seconds']:.1f} s, {summary['failed']} failed",
        "Throughput": f"{summary['requests_per_second']:.2f} requests/s, "
        f"{summary['input_tokens_per_second']:,.0f} input and "
        f"{summary['output_tokens_per_second']:,.0f} output tokens/s",
        "Goodput": f"{summary['goodput_per_second']:.2f} requests/s ({limits})",
        "TTFT, s": spread(summary["ttft_seconds"], 1, 3) or "none",
        "Inter-token, ms": spread(summary["itl_seconds"], 1000, 1) or "none",
        "Hit rate": "not reported" if hit_rate is None else f"{hit_rate:.1%}",
    }
    if summary["window_lost_rate"] is not None:
        rows["Hit rate"] += ": {device_rate:.1%} device, {host_rate:.1%} host, {store_rate:.1%} store".format(
            **summary
        )
        if summary["borrowed_rate"]:
            rows["Hit rate"] += f"; {summary['borrowed_rate']:.1%} was read from a decoder"
        rows["Window misses"] = "{rebuilt_rate:.1%} of input rebuilt, {window_lost_rate:.1%} lost".format(
            **summary
        )
    if summary["predicted_exactly"] is not None:
        rows["Hits predicted"] = f"{summary['predicted_exactly']:.1%} of requests"
    return rows


def _plot(title: str, served: list[Outcome], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    first, later, hits = figure.subplots(1, 3)
    served = sorted(served, key=lambda outcome: outcome.sent_at)
    sent_at = [outcome.sent_at for outcome in served]
    prompts = np.array([outcome.prompt_tokens for outcome in served])
    cached = np.array([outcome.cached_tokens or 0 for outcome in served])

    dots = first.scatter(sent_at, [o.ttft for o in served], c=cached / prompts, s=8, vmin=0, vmax=1)
    figure.colorbar(dots, label="share cached")
    first.set(
        title="Time to first token", xlabel="sent at, s", ylabel="s", yscale="log" if served else "linear"
    )
    if len(waits := gaps(served)):
        shares = np.linspace(0, 100, 1001)
        later.plot(shares, np.percentile(waits, shares) * 1000)
    later.set(title="Between tokens", xlabel="percentile", ylabel="ms", ylim=(0, None))
    if any(outcome.cached_tokens is not None for outcome in served):
        hits.plot(sent_at, 100 * cached.cumsum() / prompts.cumsum())
    hits.set(title="Hit rate so far", xlabel="sent at, s", ylabel="%", ylim=(0, 100))
    figure.savefig(path, dpi=120)
