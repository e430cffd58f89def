"""A pytest plugin for workers that share a GPU."""

import gc
import os

import pytest
import torch


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish() -> None:
    """After an illegal access, every CUDA call fails. The worker ends, and pytest-xdist starts another."""
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            gc.collect()  # an engine and its graphs refer to each other
            torch.cuda.empty_cache()  # the other workers need the room
        except RuntimeError:
            os._exit(1)
