"""A prefill worker's engine process."""

import time

from transom.scheduler.roles.prefill import PrefillScheduler
from transom.vital import run_and_exit
from transom.worker.engine_process import EngineProcess
from transom_prefill import PREFILL


def main() -> None:
    EngineProcess(PREFILL).run(lambda cache, config, _: PrefillScheduler(cache, config, time.monotonic))


if __name__ == "__main__":
    run_and_exit(main)
