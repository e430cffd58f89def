"""The fleet to simulate. Each field is a flag, and its docstring is the flag's help."""

from dataclasses import dataclass
from typing import Literal

from transom.errors import SetupError
from transom.settings.flags import require_at_least

GpuName = Literal["a100", "h100", "h200", "b200", "cpu"]
PolicyName = Literal["transom", "round-robin", "least-loaded", "full-kv-affinity"]
_MOST_WORKERS = 256


@dataclass(frozen=True, kw_only=True)
class FleetSettings:
    gpu: GpuName = "h200"
    """Simulate this type of GPU. cpu stands for one server core, to compare a plan with a local run."""
    tp: int | None = None
    """A worker has this many GPUs. The default is the least power of two that the weights fill to 60%
    or less."""
    prefill: int = 1
    """Simulate this many prefill workers."""
    decode: int = 1
    """Simulate this many decode workers."""
    decode_kv_memory: str | None = None
    """Each decode worker has this much KV memory. The default is --kv-memory."""
    store_size: str = "0"
    """All workers share a store of this size."""
    buckets: str | None = None
    """Split the prefill workers into buckets at these prompt lengths, such as 64K,256K."""
    policy: PolicyName = "transom"
    """Choose each request's prefill worker by this rule."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "tp", "decode")
        require_at_least(self, 0, "prefill")
        if self.prefill + self.decode > _MOST_WORKERS:
            raise SetupError(f"--prefill and --decode must add up to at most {_MOST_WORKERS}")
