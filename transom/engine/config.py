"""An engine's settings. Each field is a flag, and its docstring is the flag's help."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, pairwise
from typing import Literal

from transom.errors import SetupError

DEFAULT_CHUNK_SIZES = {"cpu": 512, "cuda": 8192}
GPU_MEMORY_SHARE = 0.85  # for weights and KV; the rest is for activations
STEPS_IN_FLIGHT = 2  # one runs while the next is planned and queued
TICK_SECONDS = 0.5

_UNITS = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _UNITS |= {f"{_prefix}{suffix}": 1024**_power for suffix in ("i", "ib")}
    _UNITS |= {f"{_prefix}{suffix}": 1000**_power for suffix in ("", "b")}


def parse_size(flag: str, text: str) -> int:
    parts = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    if not parts or parts[2] not in _UNITS:
        raise SetupError(f"{flag} must be a size such as 512MiB or 40GiB, not {text!r}")
    return int(float(parts[1]) * _UNITS[parts[2]])


def parse_tokens(flag: str, text: str) -> int:
    if not (parts := re.fullmatch(r"\s*(\d{1,10})\s*([km]?)\s*", text.lower())):
        raise SetupError(f"{flag} takes token counts such as 4096, 64K or 1M, not {text!r}")
    return int(parts[1]) * {"": 1, "k": 1 << 10, "m": 1 << 20}[parts[2]]


def parse_bucket(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    low, dash, high = text.partition("-")
    least = parse_tokens("--bucket", low) if low.strip() else 0
    most = parse_tokens("--bucket", high) if high.strip() else 1 << 62
    if not dash or least >= most:
        raise SetupError(f"--bucket must be a rising range such as 64K-256K, not {text!r}")
    return least, most


def deal_buckets(edges: str | None) -> Iterator[str]:
    """The --bucket of one prefill worker after another, from the lengths at which buckets meet."""
    lengths = sorted({parse_tokens("--buckets", edge) for edge in edges.split(",")} - {0}) if edges else []
    return cycle(f"{low}-{high}" for low, high in pairwise([0, *lengths, ""]))


def require_at_least(settings: object, least: float, *names: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) is not None and not value >= least:
            raise SetupError(f"--{name.replace('_', '-')} must be at least {least}, not {value}")


@dataclass(frozen=True, kw_only=True)
class SchedulingConfig:
    """The settings that a simulated worker has too."""

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is float32, the exact mode, on a CPU and bfloat16 on a GPU."""
    page_size: int = 64
    """Tokens per KV page: a power of two from 4 to 256."""
    chunk_size: int | None = None
    """Prompt tokens per step. By default, 512 on a CPU and 8192 on a GPU."""
    max_context: int | None = None
    """Most tokens of prompt and output together. By default, what the model and the full pool allow."""
    max_running: int = 256
    """Most requests that hold KV at once, per worker."""
    kv_memory: str | None = None
    """KV memory per worker, such as 512MiB. By default, 2GiB on a CPU and what the weights leave on a GPU."""
    window_memory: str | None = None
    """The window pool's part of --kv-memory. By default, worked out from the other limits."""
    local_prefill_tokens: int = 256
    """A decoder prefills up to this many uncached tokens itself. 0 always disaggregates."""
    queue_patience: float = 10.0
    """Cheaper prompts overtake one for this many times its own computing time. 0 keeps arrival order."""

    def __post_init__(self) -> None:
        if self.page_size not in [2**power for power in range(2, 9)]:
            raise SetupError(f"--page-size must be a power of two from 4 to 256, not {self.page_size}")
        require_at_least(self, 0, "local_prefill_tokens", "queue_patience")
        require_at_least(self, 1, "chunk_size", "max_running")
        require_at_least(self, 2, "max_context")
        if self.queue_patience > 1e6:
            raise SetupError(f"--queue-patience must be at most a million, not {self.queue_patience}")
        self.memory_bytes()

    def memory_bytes(self) -> tuple[int | None, int | None]:
        """--kv-memory and --window-memory."""
        return (
            None if self.kv_memory is None else parse_size("--kv-memory", self.kv_memory),
            None if self.window_memory is None else parse_size("--window-memory", self.window_memory),
        )


@dataclass(frozen=True, kw_only=True)
class EngineConfig(SchedulingConfig):
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    kernels: Literal["auto", "triton", "cpu"] = "auto"
    """triton on a CPU uses the interpreter, which is very slow."""
    threads: int | None = None
    """Threads of the CPU kernels. By default, one per core."""
    gpu_share: float = 1.0
    """The part of its GPU that a worker fills when --kv-memory is not given."""
    bucket: str | None = None
    """The prompt lengths that a prefill worker is meant for, such as 0-64K or 256K-. By default, all."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise SetupError(f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        if not 0 < self.gpu_share <= 1:
            raise SetupError(f"--gpu-share must be above 0 and at most 1, not {self.gpu_share}")
        require_at_least(self, 1, "threads")
        parse_bucket(self.bucket)
