"""The clock and the command line that the kernel benchmarks share."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from transom.kernels.select import select_kernels


class Timer:
    def __init__(self, device: torch.device, copy_bytes: int, repeats: int) -> None:
        self.device, self.repeats = device, repeats
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.kernels = select_kernels("triton", device, self.dtype, threads=1)
        self.filler = torch.zeros(copy_bytes // 4, device=device)
        copy = partial(torch.empty_like(self.filler).copy_, self.filler)
        self.bandwidth = 2 * copy_bytes / self.seconds(copy)

    def seconds(self, call: Callable[[], object], repeats: int | None = None) -> float:
        """The median time of a call on the device, from a cold L2 cache."""
        call()
        return statistics.median(self._time_once(call) for _ in range(repeats or self.repeats))

    def _time_once(self, call: Callable[[], object]) -> float:
        if self.device.type == "cpu":
            began = time.perf_counter()
            call()
            return time.perf_counter() - began
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(3):  # evicts the L2 cache, and keeps the card busy while several launches are queued
            self.filler.sum()
        start.record()
        call()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1000


def start(description: str | None) -> tuple[Timer, bool]:
    """Read the command line and describe the card. The flag is `--tiny`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--tiny", action="store_true", help="run toy shapes; their times mean nothing")
    tiny = parser.parse_args().tiny
    on_gpu = torch.cuda.is_available()
    if not (on_gpu or tiny):
        sys.exit("this benchmark needs a CUDA GPU and found none; --tiny checks the script without one")
    copy_bytes, repeats = (1 << 16, 1) if tiny else (1 << 30, 20)
    timer = Timer(torch.device("cuda" if on_gpu else "cpu"), copy_bytes, repeats)
    card = torch.cuda.get_device_name() if on_gpu else "Triton's interpreter"
    print(f"{card}, torch {torch.__version__}, {timer.dtype}")
    print(f"copy bandwidth, read plus written: {timer.bandwidth / 1e9:.0f} GB/s\n")
    return timer, tiny
