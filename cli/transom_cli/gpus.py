"""Shares this machine's GPUs among local workers."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from transom.engine.config import DeviceConfig, EngineConfig


def spread_over_gpus(configs: list[EngineConfig]) -> list[EngineConfig]:
    """Deal each worker's ranks a run of GPUs in turn. Workers that meet on one GPU split its memory."""
    device = configs[0].device
    if device.startswith("cuda:"):
        firsts = [int(device.removeprefix("cuda:"))] * len(configs)
    elif device != "cpu" and (gpus := _count_gpus()):
        firsts, free = [], 0
        for config in configs:
            firsts.append(free if free + config.ranks <= gpus else 0)
            free = firsts[-1] + config.ranks
    else:
        return configs
    runs = [range(first, first + config.ranks) for first, config in zip(firsts, configs, strict=True)]
    sharing = Counter(gpu for run in runs for gpu in run)
    return [
        replace(
            config, device=f"cuda:{run.start}", gpu_share=config.gpu_share / max(sharing[gpu] for gpu in run)
        )
        for config, run in zip(configs, runs, strict=True)
    ]


def place_encoders(count: int, asked: EngineConfig, workers: list[EngineConfig]) -> list[DeviceConfig]:
    """They take the GPUs after the workers', and then fit into the memory that workers leave unused."""
    config = asked.device_config()
    if not count or config.device not in ("auto", "cuda") or not (gpus := _count_gpus()):
        return [config] * count
    first = sum(worker.ranks for worker in workers)
    return [replace(config, device=f"cuda:{(first + index) % gpus}") for index in range(count)]


def _count_gpus() -> int:
    if not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        return 0  # spares the seconds that importing torch takes
    script = "import torch; print(torch.cuda.device_count())"
    counted = subprocess.run(
        [sys.executable, "-P", "-c", script], capture_output=True, text=True, timeout=300
    )
    return int(counted.stdout.split()[-1]) if counted.returncode == 0 else 0
