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
    """The type of GPU. cpu is one server core, for comparing with a local run."""
    tp: int | None = None
    """GPUs in each worker. By default, the least power of two that the weights fill to at most 60%."""
    prefill: int = 1
    """Prefill workers."""
    decode: int = 1
    """Decode workers."""
    decode_kv_memory: str | None = None
    """The decoders' KV memory, where it differs from --kv-memory."""
    store_size: str = "0"
    """The size of the store that all workers share."""
    buckets: str | None = None
    """Prompt lengths at which to split the prefill workers into groups, such as 64K,256K."""
    policy: PolicyName = "transom"
    """How the prefill worker is chosen."""

    def __post_init__(self) -> None:
        require_at_least(self, 1, "tp", "decode")
        require_at_least(self, 0, "prefill")
        if self.prefill + self.decode > _MOST_WORKERS:
            raise SetupError(f"--prefill and --decode must add up to at most {_MOST_WORKERS}")
