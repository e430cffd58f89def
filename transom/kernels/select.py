"""Chooses the back end for a device."""

import logging
import os

import torch

from transom.errors import SetupError
from transom.kernels.cpu.backend import CpuKernels
from transom.kernels.cpu.build import find_compiler
from transom.kernels.reference import Kernels

logger = logging.getLogger(__name__)


def select_kernels(
    name: str, device: torch.device, dtype: torch.dtype, threads: int, weight_dtype: str = "auto"
) -> Kernels:
    on_cpu, int8 = device.type == "cpu", weight_dtype == "int8"
    if name == "cpu" or (name == "auto" and on_cpu):
        if not on_cpu:
            raise SetupError(f"--kernels cpu cannot run on --device {device}")
        if find_compiler() is not None:
            return CpuKernels(threads, int8=int8)
        remedy = "install gcc or 'pip install ziglang'"
        if int8:
            raise SetupError(f"--weight-dtype int8 needs a C compiler; {remedy}")
        logger.warning("no C compiler, so the slow reference kernels run; %s", remedy)
        return Kernels()
    if int8:
        other = f"--kernels {name}" if on_cpu else f"a GPU ({device})"
        raise SetupError(f"--weight-dtype int8 is only for the CPU kernels, not for {other}")
    if on_cpu:
        if dtype == torch.bfloat16:
            raise SetupError("Triton's interpreter gets bfloat16 products wrong; use --dtype float32")
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    from transom.kernels.triton.backend import TritonKernels

    return TritonKernels()
