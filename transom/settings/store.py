"""The shared store's settings. Each field is a flag, and its docstring is the flag's help."""

from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from transom.errors import SetupError
from transom.settings.flags import parse_size, require_at_least
from transom.text import host_port

_MOONCAKE_PORT = 50051
_MOONCAKE_OPTIONS = ("protocol", "devices", "host", "offload")


@dataclass(frozen=True)
class MooncakeAddress:
    master_socket: tuple[str, int]
    protocol: str = "tcp"
    devices: str = ""  # RDMA adapters; by default Mooncake finds them
    host: str = ""  # where peers reach this worker; by default, loopback or its address towards the master
    offload: str = ""  # a folder

    @property
    def master(self) -> str:
        return host_port(*self.master_socket)


@dataclass(frozen=True, kw_only=True)
class StoreConfig:
    store: str | None = None
    """Workers share KV in this store: a directory, which persists, mooncake://HOST:PORT or none. By default,
    serve makes a private directory that it deletes when it stops, and other commands have no store."""
    store_size: str = "4GiB"
    """A directory may grow to this size. With Mooncake, each worker adds this much memory to the store."""
    store_timeout: float = 2.0
    """A store call that takes this many seconds counts as a miss, and the worker backs off from the store."""

    def __post_init__(self) -> None:
        require_at_least(self, 0.01, "store_timeout")
        if self.store_timeout > 600:
            raise SetupError(f"--store-timeout must be at most 600, not {self.store_timeout}")
        if not self.size_bytes() and isinstance(self.place(), str):
            raise SetupError("--store-size must be above 0 for a directory; --store none turns it off")
        self.place()

    @property
    def names_store(self) -> bool:
        return bool(self.store and self.store.strip())

    def size_bytes(self) -> int:
        return parse_size("--store-size", self.store_size)

    def place(self) -> MooncakeAddress | str | None:
        """A string is a directory."""
        text = self.store or ""
        if "://" not in text:
            return None if text.strip().lower() in ("", "none") else text
        try:
            url = urlsplit(text)
            if url.scheme != "mooncake" or not url.hostname or url.path.strip("/"):
                raise ValueError("it must be a directory, mooncake://HOST:PORT or none")
            options = dict(parse_qsl(url.query, strict_parsing=bool(url.query)))
            if unknown := options.keys() - _MOONCAKE_OPTIONS:
                raise ValueError(f"{min(unknown)!r} is not one of {', '.join(_MOONCAKE_OPTIONS)}")
            if options.get("protocol", "tcp") not in ("tcp", "rdma"):
                raise ValueError("the protocol must be tcp or rdma")
            return MooncakeAddress((url.hostname, url.port or _MOONCAKE_PORT), **options)
        except ValueError as error:
            raise SetupError(f"--store {text!r}: {error}") from error
