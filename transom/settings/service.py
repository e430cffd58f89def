"""Settings that every service has. Each field is a flag, and its docstring is the flag's help."""

import re
from dataclasses import dataclass
from typing import Literal

from transom.errors import SetupError
from transom.settings.flags import require_at_least
from transom.text import is_loopback
from transom.wire.status import NixlBackend


@dataclass(frozen=True, kw_only=True)
class ServiceSettings:
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 8000
    """The port to listen on."""
    revision: str | None = None
    """A branch, tag or commit of a Hugging Face model, the same on all services. By default, main."""
    revision_from: str | None = None
    """URLs of other services with this flag, with spaces between them. Without --revision, take the commit
    of the first that is running, so that a restart after a push still pairs with them."""
    internal_secret: str | None = None
    """Shared by all services, and checked on every internal call. Pass it as a variable, not a flag."""
    link_timeout: float = 10.0
    """Seconds of silence after which a worker counts as lost, and a lease on KV runs out."""
    queue_timeout: float = 600.0
    """Seconds that a request may wait in a queue."""
    drain_timeout: float = 30.0
    """Seconds that a service which is told to stop gives its requests to finish or move."""
    step_timeout: float | None = None
    """Seconds after which a step that has not ended ends its worker. By default 600, or an encoder's 1800."""
    nixl_backend: NixlBackend = "UCX"
    """What moves KV and embeddings, the same on all workers and encoders. AWS's EFA needs LIBFABRIC."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages to print."""
    log_format: Literal["text", "json"] = "text"
    """json also logs each request, as text does at the debug level."""

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise SetupError(f"--port must be from 0 to 65535, not {self.port}")
        if not all(re.fullmatch(r"https?://\S+", url) for url in (self.revision_from or "").split()):
            raise SetupError(f"--revision-from takes http:// or https:// URLs, not {self.revision_from!r}")
        secret = self.internal_secret
        if secret is not None and not (secret.isascii() and secret.isprintable() and secret.strip()):
            raise SetupError("--internal-secret must be printable ASCII on one line, and not blank")
        require_at_least(self, 2, "link_timeout")
        require_at_least(self, 1, "queue_timeout", "step_timeout")
        require_at_least(self, 0, "drain_timeout")

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)
