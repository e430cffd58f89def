"""The router's own settings. Each field is a flag, and its docstring is the flag's help."""

from dataclasses import dataclass

from transom.engine.config import require_at_least


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    served_model_name: str | None = None
    """The name that requests give as their model. By default, MODEL as it was typed."""
    api_key: str | None = None
    """Require this bearer token on everything but the probes and the metrics."""
    max_requests: int = 2048
    """Most requests in progress at once. Further ones get 429."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "max_requests")
