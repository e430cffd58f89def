"""The encoder's own settings. Each field is a flag, and its docstring is the flag's help."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Literal

from transom.errors import SetupError
from transom.models.towers.settings import TowerSettings
from transom.settings.flags import parse_size, require_at_least
from transom_encoder.files.limits import FileLimits

_LEAST_MEMORY = 64 * 2**20


@dataclass(frozen=True, kw_only=True)
class MediaSettings(FileLimits, TowerSettings):
    max_media_bytes: str = "512MiB"
    """An image, video or audio file may be this large."""
    download_timeout: float = 60.0
    """A file must arrive within this many seconds, redirects included."""
    allow_private_media: str = ""
    """Media may be fetched from these private networks, such as 10.0.0.0/8,127.0.0.1, or from all."""
    max_media_queue: int = 4096
    """An encoder takes this many files and pieces of files at once. Further requests get 429."""
    media_spool: str = "8GiB"
    """An encoder keeps recent files in this much temporary disk space."""
    media_memory: str = "4GiB"
    """Each process that decodes media may use this much memory. A file that needs more is refused."""
    media_timeout: float = 120.0
    """Opening a file, or decoding an image, a sound or a run of frames, may take this many seconds."""
    media_sandbox: Literal["on", "off"] = "on"
    """A seccomp filter keeps the processes that decode media from files, the network and other processes."""
    embedding_cache: str | None = None
    """A machine's encoders share embeddings in this folder. By default, it is under /dev/shm."""
    embedding_cache_size: str = "2GiB"
    """The embedding cache may take this much, but at most half of its file system. 0 turns it off."""

    def __post_init__(self) -> None:
        FileLimits.__post_init__(self)
        require_at_least(self, 1, "download_timeout", "max_media_queue", "media_timeout")
        for name in ("max_media_bytes", "media_spool", "embedding_cache_size"):
            self.size(name)
        if self.size("media_memory") < _LEAST_MEMORY:
            raise SetupError(f"--media-memory must be at least 64MiB, not {self.media_memory}")
        self.allowed_networks()

    def size(self, name: str) -> int:
        return parse_size(f"--{name.replace('_', '-')}", getattr(self, name))

    def allowed_networks(self) -> list[IPv4Network | IPv6Network]:
        text = (
            "0.0.0.0/0 ::/0"
            if self.allow_private_media.strip().lower() == "all"
            else self.allow_private_media
        )
        try:
            return [ip_network(word, strict=False) for word in text.replace(",", " ").split()]
        except ValueError as error:
            raise SetupError(
                f"--allow-private-media takes addresses and networks, or all: {error}"
            ) from error
