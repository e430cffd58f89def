"""Computes prompts, and holds their KV until a decode worker has read it."""

from transom.settings.engine import USUAL_ROWS
from transom.settings.role import WorkerRole

PREFILL = WorkerRole(
    name="prefill",
    engine_module="transom_prefill.engine",
    samples=False,
    most_running=USUAL_ROWS,  # its requests soon leave
    nixl_tiers=("device",),
)
