"""A decode worker's engine process."""

import time

from transom.scheduler.roles.decode import DecodeScheduler
from transom.vital import run_and_exit
from transom.worker.engine_process import EngineProcess
from transom_decode import DECODE


def main() -> None:
    EngineProcess(DECODE).run(
        lambda cache, config, submit: DecodeScheduler(cache, config, time.monotonic, submit)
    )


if __name__ == "__main__":
    run_and_exit(main)
