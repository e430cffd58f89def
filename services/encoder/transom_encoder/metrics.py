"""The encoder's metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"transom_{name}", meaning, labels, registry=registry)

        meaning = "This many files are being inspected, or pieces of them encoded."
        self.jobs = Gauge("transom_encoder_jobs", meaning, registry=registry)
        self.inspections = counter("media_inspections", "The encoder inspected this many files.", "outcome")
        self.lookups = counter("embedding_cache_lookups", "The cache had this many lookups.", "result")
        for outcome in ("ok", "invalid", "overloaded"):
            self.inspections.labels(outcome)
        for result in ("hit", "miss"):
            self.lookups.labels(result)
        self._passes = counter("encoder_passes", "The vision and audio models ran this many forward passes.")
        self._units = counter("encoded_units", "This many images and parts of video or audio were encoded.")
        self._tokens = counter("encoded_tokens", "The encoder made embeddings for this many tokens.")
        self._seconds = counter("encoder_busy_seconds", "Forward passes took this many seconds.")

    def count_pass(self, units: int, tokens: int, seconds: float) -> None:
        self._passes.inc()
        self._units.inc(units)
        self._tokens.inc(tokens)
        self._seconds.inc(seconds)
