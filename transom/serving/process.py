"""Child processes that cannot outlive their parent."""

import asyncio
import ctypes
import signal
import sys
from typing import Any

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


async def start_module(module: str, *arguments: str, **options: Any) -> asyncio.subprocess.Process:
    """Run `python -m module`, with the working directory kept off its import path."""
    options.setdefault("stdin", asyncio.subprocess.DEVNULL)
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", module, *arguments),
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        **options,
    )


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
