"""On PYTHONPATH, it holds a CPU's engines and encoders to a GPU's rules about threads.

A worker's NIXL agent goes without a progress thread. And each thread that is started is watched until it
calls `use_in_this_thread`: what it does before that with NIXL or the device is printed.
"""

import os
import sys
import threading

_COMMAND = " ".join(sys.orig_argv)
_IS_ENGINE, _IS_ENCODER = (
    "-m transom_" in _COMMAND and ".engine " in _COMMAND,
    "transom_cli encoder " in _COMMAND,
)
_DEVICE_CODE = ("transom/transport/agent.py", "transom/transport/ucx.py", "transom/kernels/")
_DEVICE_CODE += ("transom/engine/runner.py", "transom/engine/hardware/host.py", "torch/nn/")
_DEVICE_CALLS = (
    "side_stream",
    "mark",
    "upload",
    "download",
    "allocate_pinned",
    "load_towers",
    "_run_on_device",
)


def _watch(frame, event, callee):
    code = frame.f_code
    if event == "call" and code.co_name == "use_in_this_thread":
        _say("context set", frame.f_back)
    elif event == "call":
        is_mixed = code.co_filename.endswith("kernels/device.py")  # it also chooses the device
        if code.co_name in _DEVICE_CALLS or (
            not is_mixed and any(part in code.co_filename for part in _DEVICE_CODE)
        ):
            _say("no context", frame)
    # An encoder's other threads work on tensors in host memory, which here look like the device's.
    elif event == "c_call" and _IS_ENGINE and _is_torch(callee):
        _say("no context", frame)


def _is_torch(function):
    return isinstance(function.__self__, torch.Tensor) or (function.__module__ or "").startswith("torch")


def _say(verdict, frame):
    sys.setprofile(None)
    os.write(2, f"threads: {verdict} in {frame.f_code.co_qualname}\n".encode())


if _IS_ENGINE or _IS_ENCODER:
    import torch

    from transom.transport import agent, reader

    threading.setprofile(_watch)
    if _IS_ENGINE:
        agent._needs_polling = lambda device, backend: True
    if os.environ.get("READER_FORGETS_ITS_CONTEXT"):
        reader.use_in_this_thread = lambda device: None
