"""An engine's settings. Each field is a flag, and its docstring is the flag's help."""

import re
from dataclasses import dataclass
from typing import Literal

from transom.errors import SetupError
from transom.settings.flags import parse_bucket, parse_size, require_at_least
from transom.settings.parallel import ParallelConfig
from transom.settings.store import StoreConfig

Drafting = Literal["auto", "always", "never"]
MOST_DRAFTS = 3
DEFAULT_CHUNK_SIZES = {"cpu": 512, "cuda": 8192}
# The least default of --max-running. No more rows have logits at once, and graphs for more are apart.
USUAL_ROWS = 256
STEPS_IN_FLIGHT = 2  # one runs while the next is planned and queued
TICK_SECONDS = 0.5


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
    """Most tokens of prompt and output together. By default, what the model and --kv-memory allow."""
    max_running: int | None = None
    """Most requests that hold KV at once, per worker and data-parallel group. By default, 256 on a prefill
    worker, and on a decoder as many of 2K tokens as fit in --kv-memory, from 256 to 4096."""
    kv_memory: str | None = None
    """KV memory per worker, such as 512MiB. By default, 2GiB on a CPU, and on a GPU what the weights
    and the largest step leave."""
    window_memory: str | None = None
    """Fixes the part of --kv-memory that holds window pages. By default, it follows the traffic."""
    host_kv_memory: str | None = None
    """Host memory per worker for KV that its device has no room for. By default, up to three times
    --kv-memory on a GPU, and 0 on a CPU and in a plan."""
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
        self.host_bytes()

    def host_bytes(self) -> int | None:
        return None if self.host_kv_memory is None else parse_size("--host-kv-memory", self.host_kv_memory)

    def memory_bytes(self) -> tuple[int | None, int | None]:
        """--kv-memory and --window-memory."""
        return (
            None if self.kv_memory is None else parse_size("--kv-memory", self.kv_memory),
            None if self.window_memory is None else parse_size("--window-memory", self.window_memory),
        )


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    """An encoder's share of an engine's settings."""

    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """auto is float32 on a CPU and bfloat16 on a GPU."""
    threads: int | None = None
    """Threads that decode media, and those of a CPU's forward pass. By default, one for each core."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise SetupError(f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        require_at_least(self, 1, "threads")


@dataclass(frozen=True, kw_only=True)
class EngineConfig(SchedulingConfig, StoreConfig, ParallelConfig):
    device: str = "auto"
    """auto, cpu, cuda or cuda:N. A worker's ranks take consecutive GPUs from there on."""
    kernels: Literal["auto", "triton", "cpu"] = "auto"
    """triton on a CPU uses the interpreter, which is very slow."""
    threads: int | None = None
    """Threads of each rank's CPU kernels. By default, its share of the cores."""
    gpu_share: float = 1.0
    """The part of its GPU that a worker fills when --kv-memory is not given."""
    bucket: str | None = None
    """The prompt lengths that a prefill worker is meant for, such as 0-64K or 256K-. By default, all."""
    kv_dtype: Literal["auto", "fp8"] = "auto"
    """auto follows --dtype. fp8 holds more, and changes the output a little."""
    graphs: Literal["auto", "on", "off"] = "auto"
    """Steps are recorded once and replayed. A CPU replays only decode steps, unless this is on."""
    mtp: int | None = None
    """Draft layers to use, from 0 to 3. By default, all that the checkpoint has."""
    drafting: Drafting = "auto"
    """auto stops drafting while it is slower than plain decoding."""
    prefill_mtp: Literal["on", "off"] = "on"
    """off leaves the draft layers without the prompt's KV, which shows what that KV is worth."""
    mtp_state: Literal["normed", "raw"] = "normed"
    """Whether draft layers get the model's state after its final norm, as in SGLang and vLLM, or before."""
    window_keys: int | None = None
    """Keys that a window layer's query sees, itself included. MiMo's are 129 in SGLang and 128 in vLLM."""

    def __post_init__(self) -> None:
        SchedulingConfig.__post_init__(self)
        StoreConfig.__post_init__(self)
        ParallelConfig.__post_init__(self)
        if self.mtp is not None and not 0 <= self.mtp <= MOST_DRAFTS:
            raise SetupError(f"--mtp must be from 0 to {MOST_DRAFTS}, not {self.mtp}")
        self.device_config()
        if not 0 < self.gpu_share <= 1:
            raise SetupError(f"--gpu-share must be above 0 and at most 1, not {self.gpu_share}")
        require_at_least(self, 1, "window_keys")
        parse_bucket(self.bucket)

    def device_config(self) -> DeviceConfig:
        return DeviceConfig(device=self.device, dtype=self.dtype, threads=self.threads)
