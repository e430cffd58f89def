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
    """The model computes in this type. auto is bfloat16 on a GPU, and the exact float32 on a CPU."""
    page_size: int = 64
    """A page holds the KV of this many tokens. It must be a power of two from 4 to 256."""
    chunk_size: int | None = None
    """A step computes up to this many prompt tokens. The default is 512 on a CPU and 8192 on a GPU."""
    max_context: int | None = None
    """A prompt and its answer may have this many tokens together. The default is the model's limit, or what
    KV memory holds if that is less."""
    max_running: int | None = None
    """This many requests may hold KV at once in each data-parallel group. The default is 256 on a prefill
    worker. A decode worker takes as many 2K-token requests as its KV memory fits, from 256 to 4096."""
    kv_memory: str | None = None
    """Each worker has this much KV memory, such as 512MiB, for full and window pages together. The default is
    what the weights and the largest step leave on a GPU. On a CPU it is 2GiB, or more if one request of 8,192
    tokens needs more."""
    window_memory: str | None = None
    """Window pages get this fixed part of --kv-memory. By default, the split follows the traffic."""
    host_kv_memory: str | None = None
    """Each worker uses this much host memory for KV that its device has no room for. The default is up to
    three times --kv-memory on a GPU, and 0 on a CPU and in a plan."""
    local_prefill_tokens: int = 256
    """A decode worker computes up to this many uncached prompt tokens itself, and more of a follow-up if that
    is quicker. With 0, every prompt goes to a prefill worker."""
    queue_patience: float = 10.0
    """Cheaper prompts may overtake a prompt for this many times its computing time. 0 keeps their order."""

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
    """The encoder runs on this device: auto, cpu, cuda or cuda:N. auto takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The encoder computes in this type. auto is bfloat16 on a GPU and float32 on a CPU."""
    threads: int | None = None
    """This many threads decode media, and run the model on a CPU. The default is one for each core."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise SetupError(f"--device must be auto, cpu, cuda or cuda:N, not {self.device!r}")
        require_at_least(self, 1, "threads")


@dataclass(frozen=True, kw_only=True)
class EngineConfig(SchedulingConfig, StoreConfig, ParallelConfig):
    device: str = "auto"
    """The worker runs on this device: auto, cpu, cuda or cuda:N. auto takes a GPU if there is one. Several
    ranks take consecutive GPUs from there on."""
    kernels: Literal["auto", "triton", "cpu"] = "auto"
    """These kernels run the model. auto suits the device. On a CPU, triton is interpreted and very slow."""
    threads: int | None = None
    """Each rank's CPU kernels use this many threads. The default is the rank's share of the cores."""
    gpu_share: float = 1.0
    """A worker fills this fraction of its GPU's memory, unless --kv-memory is given."""
    bucket: str | None = None
    """A prefill worker is meant for these prompt lengths, such as 0-64K or 256K-. The default is all."""
    weight_dtype: Literal["auto", "int8"] = "auto"
    """Weights are kept in this type. auto keeps them exact. On a CPU, int8 quantises them as they load, which
    is faster and changes the output a little. Weights that are stored in FP8 or 4 bits stay so."""
    kv_dtype: Literal["auto", "fp8"] = "auto"
    """KV is kept in this type. auto follows --dtype. fp8 holds more, and changes the output a little."""
    graphs: Literal["auto", "on", "off"] = "auto"
    """Steps run as CUDA graphs unless this is off. A CPU records only decode steps, unless this is on."""
    mtp: int | None = None
    """This many MTP layers, from 0 to 3, make draft tokens. The default is all that the checkpoint has."""
    drafting: Drafting = "auto"
    """Draft tokens come from MTP layers and from text that repeats. auto makes them while they gain time."""
    prefill_mtp: Literal["on", "off"] = "on"
    """With off, the MTP layers get no KV for the prompt. Use it to measure how much that KV helps."""
    mtp_state: Literal["normed", "raw"] = "normed"
    """The MTP layers get the model's state after its final norm, as in SGLang and vLLM, or raw before it."""
    window_keys: int | None = None
    """A window layer's query sees this many keys, its own included. For MiMo the default is 129, as in
    SGLang, while vLLM uses 128."""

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

    @property
    def matrix_bytes(self) -> float | None:
        """What a weight takes once --weight-dtype has quantised it, with its share of a scale."""
        return 1 + 2 / 192 if self.weight_dtype == "int8" else None

    def device_config(self) -> DeviceConfig:
        return DeviceConfig(device=self.device, dtype=self.dtype, threads=self.threads)
