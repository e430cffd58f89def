"""What a service hands to the shared code to make it a prefill or a decode worker, beside its scheduler."""

from typing import NamedTuple

from transom.kv.layout import Tier
from transom.wire.status import Role


class WorkerRole(NamedTuple):
    name: Role
    engine_module: str  # run as each rank's process
    samples: bool  # so it warms up the sampler, and follows grammars
    most_running: int  # the default of --max-running grows with KV memory up to this
    nixl_tiers: tuple[Tier, ...]  # the memory that it registers for reads between workers
