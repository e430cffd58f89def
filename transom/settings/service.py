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
    """The service listens on this address. With serve, the router does, and workers stay on loopback."""
    port: int = 8000
    """The service listens on this port. With serve, the router does, and workers take free ports."""
    revision: str | None = None
    """All services must load this branch, tag or commit of a Hugging Face model. The default is main."""
    revision_from: str | None = None
    """Without --revision, the service takes the commit of the first running service at these URLs, so that it
    still matches them after a push to the model. Put spaces between the URLs."""
    internal_secret: str | None = None
    """All services share this secret, and check it on every internal call. Pass it as a variable."""
    link_timeout: float = 10.0
    """After this many seconds of silence, a worker counts as lost, and KV held for it is released."""
    queue_timeout: float = 600.0
    """A request may wait in a queue for this many seconds."""
    drain_timeout: float = 30.0
    """A service that is told to stop gives its requests this many seconds to finish or migrate."""
    step_timeout: float | None = None
    """A worker exits if a step takes this many seconds. The default is 600, or 1800 for an encoder."""
    nixl_backend: NixlBackend = "UCX"
    """NIXL moves KV and embeddings with this, which must be the same everywhere. EFA needs LIBFABRIC."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The log shows messages of this level and above."""
    log_format: Literal["text", "json"] = "text"
    """The log has this format. json logs each request, which text does only at the debug level."""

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
