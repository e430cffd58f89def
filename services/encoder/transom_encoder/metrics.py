"""The encoder's metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"transom_{name}", meaning, labels, registry=registry)

        self.jobs = Gauge("transom_encoder_jobs", "Inspections and pieces in progress", registry=registry)
        self.inspections = counter("media_inspections", "Items inspected", "outcome")
        self.lookups = counter("embedding_cache_lookups", "Pieces looked for in the cache", "result")
        for outcome in ("ok", "invalid", "overloaded"):
            self.inspections.labels(outcome)
        for result in ("hit", "miss"):
            self.lookups.labels(result)
        self._passes = counter("encoder_passes", "Forward passes of the towers")
        self._units = counter(
            "encoded_units", "Images, runs of frames and stretches of sound in those passes"
        )
        self._tokens = counter("encoded_tokens", "Embeddings that those passes made")
        self._seconds = counter("encoder_busy_seconds", "Time spent in those passes")

    def count_pass(self, units: int, tokens: int, seconds: float) -> None:
        self._passes.inc()
        self._units.inc(units)
        self._tokens.inc(tokens)
        self._seconds.inc(seconds)
