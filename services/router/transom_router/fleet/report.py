"""What the cache did for a sequence: the `kv_report` of a response."""

from dataclasses import dataclass

from transom.wire.messages import Hit


@dataclass(slots=True)
class KVReport:
    prefill_worker: str | None = None
    decode_worker: str | None = None
    predicted_tokens: int = 0
    device_tokens: int = 0
    host_tokens: int = 0
    store_tokens: int = 0
    borrowed_tokens: int = 0  # they count as the device's too
    rebuilt_tokens: int = 0
    window_lost_tokens: int = 0
    transferred_bytes: int = 0
    migrations: int = 0

    @property
    def cached_tokens(self) -> int:
        return self.device_tokens + self.host_tokens + self.store_tokens

    def record(self, hit: Hit, most: int | None) -> None:
        on_device = hit.device_tokens + hit.borrowed_tokens
        most = on_device + hit.host_tokens + hit.store_tokens if most is None else most
        self.store_tokens = min(hit.store_tokens, most)
        self.host_tokens = min(hit.host_tokens, most - self.store_tokens)
        self.device_tokens = min(on_device, most - self.store_tokens - self.host_tokens)
        self.borrowed_tokens = min(hit.borrowed_tokens, self.device_tokens)
        self.rebuilt_tokens, self.window_lost_tokens = hit.rebuilt_tokens, hit.window_lost_tokens
