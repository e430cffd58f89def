"""Shares this machine's GPUs among local workers."""

import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from transom.engine.config import EngineConfig


def spread_over_gpus(config: EngineConfig, workers: int) -> list[EngineConfig]:
    """Deal workers out in turn. Those that meet on one GPU split its memory."""
    if config.device.startswith("cuda:"):
        devices = [config.device] * workers
    elif config.device != "cpu" and (gpus := _count_gpus()):
        devices = [f"cuda:{worker % gpus}" for worker in range(workers)]
    else:
        return [config] * workers
    sharing = Counter(devices)
    return [
        replace(config, device=device, gpu_share=config.gpu_share / sharing[device]) for device in devices
    ]


def _count_gpus() -> int:
    if not any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        return 0  # spares the seconds that importing torch takes
    script = "import torch; print(torch.cuda.device_count())"
    counted = subprocess.run(
        [sys.executable, "-P", "-c", script], capture_output=True, text=True, timeout=300
    )
    return int(counted.stdout.split()[-1]) if counted.returncode == 0 else 0
