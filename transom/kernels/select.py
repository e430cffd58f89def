"""Chooses the back end for a device."""

import logging
import os

import torch

from transom.errors import SetupError
from transom.kernels.cpu.backend import CpuKernels
from transom.kernels.cpu.build import find_compiler
from transom.kernels.reference import Kernels

logger = logging.getLogger(__name__)


def select_kernels(name: str, device: torch.device, dtype: torch.dtype, threads: int) -> Kernels:
    on_cpu = device.type == "cpu"
    if name == "cpu" or (name == "auto" and on_cpu):
        if not on_cpu:
            raise SetupError(f"--kernels cpu cannot run on --device {device}")
        if find_compiler() is None:
            logger.warning(
                "no C compiler, so the slow reference kernels run; install gcc or 'pip install ziglang'"
            )
            return Kernels()
        return CpuKernels(threads)
    if on_cpu:
        if dtype == torch.bfloat16:
            raise SetupError("Triton's interpreter gets bfloat16 products wrong; use --dtype float32")
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    from transom.kernels.triton.backend import TritonKernels

    return TritonKernels()
