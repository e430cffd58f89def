"""Shares this machine's GPUs, and their memory, among local workers and encoders."""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transom.checkpoint.spec import ModelSpec
from transom.errors import SetupError
from transom.settings.engine import DeviceConfig, EngineConfig
from transom_cli.doctor.host import host_memory
from transom_cli.plan.cost import ParameterCounts

_ASKING_SECONDS = 300
_MOST_IN_WEIGHTS = 0.75  # of a device's memory; each worker also needs room for its steps and its KV
_SMALL_WEIGHTS = 1 << 30  # not worth the seconds that asking about GPUs takes


@dataclass(frozen=True)
class Placement:
    workers: list[EngineConfig]
    encoders: list[DeviceConfig]

    def shares_with_workers(self, encoder: DeviceConfig) -> bool:
        return not _tenants(self.workers).keys().isdisjoint(_gpus(encoder))

    def shares(self) -> list[float]:
        """Each worker's `gpu_share`: its equal part of what is free now, on the tightest of its GPUs.

        The encoders that share those GPUs must have taken their memory, and no worker may have started.
        """
        workers, everyone = _tenants(self.workers), _tenants([*self.workers, *self.encoders])
        shared = [gpu for gpu in workers if everyone[gpu] > 1]  # a worker alone looks for itself
        free = {gpu: left / total for gpu, left, total in _memory_of(shared)}
        return [
            min(
                (min(worker.gpu_share, free.get(gpu, 1)) / workers[gpu] for gpu in _gpus(worker)),
                default=worker.gpu_share,
            )
            for worker in self.workers
        ]


def place(workers: list[EngineConfig], encoders: int) -> Placement:
    """Deal each worker's ranks a run of GPUs in turn, and then each encoder the least crowded GPU."""
    asked = workers[-1].device_config()
    if asked.device not in ("auto", "cuda") or not (gpus := _count_gpus()):
        return Placement(workers, [asked] * encoders)
    placed, free = Placement([], []), 0
    for worker in workers:
        first = free if free + worker.ranks <= gpus else 0
        placed.workers.append(replace(worker, device=f"cuda:{first}"))
        free = first + worker.ranks
    for _ in range(encoders):
        emptiest = min(range(gpus), key=_tenants([*placed.workers, *placed.encoders]).__getitem__)
        placed.encoders.append(replace(asked, device=f"cuda:{emptiest}"))
    return placed


def is_crowded(workers: list[EngineConfig], spec: ModelSpec) -> bool:
    """Whether workers that share a GPU, or the host's memory, would fill it with their weights."""
    if ParameterCounts.of(spec, 4).size < _SMALL_WEIGHTS:
        return False
    placed = place(workers, encoders=0).workers
    tenants, wanted = _tenants(placed), workers[0].dtype
    is_narrow = wanted == "bfloat16" or (wanted == "auto" if tenants else spec.is_stored_in_bfloat16)
    weights = ParameterCounts.of(spec, 2 if is_narrow else 4)
    if not tenants:
        if most := workers[0].matrix_bytes:
            dense, expert = (min(each, most) for each in (weights.dense_bytes, weights.expert_bytes))
            weights = replace(weights, dense_bytes=dense, expert_bytes=expert)
        return sum(weights.held(worker.dp) for worker in placed) > _MOST_IN_WEIGHTS * host_memory(Path("/"))
    return any(
        sum(weights.held(worker.dp) / worker.ranks for worker in placed if gpu in _gpus(worker))
        > _MOST_IN_WEIGHTS * min(free, workers[0].gpu_share * total)
        for gpu, free, total in _memory_of([gpu for gpu, count in tenants.items() if count > 1])
    )


def _gpus(config: EngineConfig | DeviceConfig) -> range:
    if not (index := config.device.partition(":")[2]):
        return range(0)
    return range(int(index), int(index) + (config.ranks if isinstance(config, EngineConfig) else 1))


def _tenants(configs: Sequence[EngineConfig | DeviceConfig]) -> Counter[int]:
    return Counter(gpu for config in configs for gpu in _gpus(config))


def _count_gpus() -> int:
    if not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        return 0  # spares the seconds that importing torch takes
    return int(_ask_torch("torch.cuda.device_count()"))


def _memory_of(gpus: list[int]) -> list[tuple[int, int, int]]:
    """Each with its free and total bytes. The asking process's context counts as taken."""
    if not gpus:
        return []
    # A GPU that is not there is left for its worker to report.
    return list(
        _ask_torch(
            f"[[gpu, *torch.cuda.mem_get_info(gpu)] for gpu in {gpus} if gpu < torch.cuda.device_count()]"
        )
    )


def _ask_torch(expression: str) -> Any:
    """In a process of its own, so that the supervisor holds no GPU memory."""
    command = [sys.executable, "-P", "-c", f"import torch; print(); print({expression})"]
    try:
        asked = subprocess.run(command, capture_output=True, text=True, timeout=_ASKING_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise SetupError(f"the GPUs did not answer PyTorch in {_ASKING_SECONDS} s") from error
    if asked.returncode:
        errors = [line for line in asked.stderr.splitlines() if "Error" in line]
        reason = errors[-1] if errors else f"status {asked.returncode}"
        raise SetupError(f"PyTorch cannot read the GPUs ({reason}); 'transom doctor' checks them")
    return json.loads(asked.stdout.splitlines()[-1])
