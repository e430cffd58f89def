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
    """The largest file of an image, a video or a sound."""
    download_timeout: float = 60.0
    """Seconds in which a file must arrive, redirects included."""
    allow_private_media: str = ""
    """Private networks that media may be fetched from, such as 10.0.0.0/8,127.0.0.1, or all."""
    max_media_queue: int = 4096
    """Most items and pieces that an encoder works on or holds waiting. Further ones get 429."""
    media_spool: str = "8GiB"
    """Temporary disk space for the files that an encoder has inspected lately."""
    media_memory: str = "4GiB"
    """Most memory for each process that decodes media. A file that needs more is refused."""
    media_timeout: float = 120.0
    """Most seconds to open a file, or to decode a picture, a sound or a run of frames."""
    media_sandbox: Literal["on", "off"] = "on"
    """The seccomp filter that keeps those processes from files, the network and other processes."""
    embedding_cache: str | None = None
    """The folder in which a machine's encoders share embeddings. By default, one in /dev/shm."""
    embedding_cache_size: str = "2GiB"
    """That folder's limit, or half of its file system if that is less. 0 turns the cache off."""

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
