"""The router's own settings. Each field is a flag, and its docstring is the flag's help."""

import re
from dataclasses import dataclass
from pathlib import Path

from transom.errors import SetupError
from transom.settings.flags import require_at_least


@dataclass(frozen=True, kw_only=True)
class KubernetesSettings:
    kubernetes_selector: str | None = None
    """Find workers behind the Services with these labels, such as app.kubernetes.io/instance=demo."""
    kubernetes_namespace: str | None = None
    """Those Services' namespace. By default the router's own, or with --kubeconfig, default."""
    kubeconfig: Path | None = None
    """For a router outside the cluster. By default, its pod's service account is used."""


@dataclass(frozen=True, kw_only=True)
class RouterSettings:
    served_model_name: str | None = None
    """The name that requests give as their model. By default, MODEL as it was typed."""
    api_key: tuple[str, ...] = ()
    """Require this key. Repeat it, or put spaces in its variable, for tenants that share no cache."""
    admin_key: str | None = None
    """The key that reads /status, which a server with --api-key shows to no tenant. Pass it as a variable."""
    metrics_port: int | None = None
    """Serve /metrics, which needs no key, on this port and not beside the API."""
    max_requests: int = 2048
    """Most requests in progress at once. Further ones get 429."""
    max_queue: int = 1024
    """Most requests that await their first token, over all routers. Further ones get 429."""
    max_media_items: int = 512
    """Most images, videos and sounds in one request."""
    max_migrations: int = 3
    """Times that a request goes on elsewhere after a worker failed under it. Drains do not count."""
    migration_timeout: float = 120.0
    """Seconds that a request whose worker was lost waits for another to be ready."""
    drain_delay: float = 0.0
    """Seconds that a router which is told to stop still takes connections, until its load balancer knows."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "max_requests", "max_queue")
        require_at_least(self, 0, "max_media_items", "max_migrations", "migration_timeout", "drain_delay")
        if self.metrics_port is not None and not 1 <= self.metrics_port <= 65535:
            raise SetupError(f"--metrics-port must be from 1 to 65535, not {self.metrics_port}")
        if not all(re.fullmatch("[!-~]+", key) for key in self.api_key):
            raise SetupError("--api-key must be printable ASCII without spaces, and not empty")
        if self.admin_key is not None and not re.fullmatch("[!-~]+", self.admin_key):
            raise SetupError("--admin-key must be printable ASCII without spaces, and not empty")
        if self.admin_key in self.api_key:
            raise SetupError("--admin-key must differ from every --api-key")
