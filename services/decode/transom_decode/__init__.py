"""Reads KV from prefill workers, and generates."""

from transom.settings.role import WorkerRole

DECODE = WorkerRole(
    name="decode",
    engine_module="transom_decode.engine",
    samples=True,
    most_running=4096,
    nixl_tiers=("device", "host"),  # a hand-over waits in host memory when the device is full
)
