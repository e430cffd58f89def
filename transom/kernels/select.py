"""Chooses the back end for a device."""

import os

import torch

from transom.errors import SetupError
from transom.kernels.reference import Kernels


def select_kernels(name: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    on_cpu = device.type == "cpu"
    if name == "cpu" or (name == "auto" and on_cpu):
        if not on_cpu:
            raise SetupError(f"--kernels cpu cannot run on --device {device}")
        from transom.kernels.cpu.backend import CpuKernels

        return CpuKernels()
    if on_cpu:
        if dtype == torch.bfloat16:
            raise SetupError("Triton's interpreter gets bfloat16 products wrong; use --dtype float32")
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    from transom.kernels.triton.backend import TritonKernels

    return TritonKernels()
