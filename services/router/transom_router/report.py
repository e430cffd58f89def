"""What the cache did for a sequence: the `kv_report` of a response."""

from dataclasses import dataclass


@dataclass(slots=True)
class KVReport:
    prefill_worker: str | None = None
    decode_worker: str | None = None
    predicted_tokens: int = 0
    device_tokens: int = 0
    host_tokens: int = 0
    store_tokens: int = 0
    rebuilt_tokens: int = 0
    window_lost_tokens: int = 0
    transferred_bytes: int = 0
    migrations: int = 0

    @property
    def cached_tokens(self) -> int:
        return self.device_tokens + self.host_tokens + self.store_tokens
