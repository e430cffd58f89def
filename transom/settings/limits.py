"""A scheduler's limits."""

from dataclasses import dataclass

from transom.kv.frames import NO_ARENA, ArenaSize
from transom.settings.engine import Drafting


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    kv_format: str
    vocab_size: int
    max_context: int
    max_running: int
    chunk_size: int  # prompt tokens in one step
    max_waiting: int = 4096
    queue_seconds: float = 600.0
    lease_seconds: float = 10.0
    local_prefill_tokens: int = 0
    queue_patience: float = 0.0
    bucket: tuple[int, int] | None = None
    host_sizes: ArenaSize = NO_ARENA
    store: str = ""  # its identity, if there is one
    store_seconds: float = 2.0
    domain: int = 0
    drafting: Drafting = "auto"
    embedding_pages: int = 0
    longest_image: int = 0  # that a step must hold whole, even if it is over `chunk_size`

    @property
    def most_prompt_tokens(self) -> int:
        """In one step."""
        return max(self.chunk_size, self.longest_image)
