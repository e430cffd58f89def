"""A decode worker's engine process, which also reads KV from prefill workers."""

import time

from transom.scheduler.decode import DecodeScheduler
from transom.serving.engine_process import EngineProcess
from transom.serving.vital import run_and_exit


def main() -> None:
    EngineProcess("decode").run(
        lambda cache, config, submit: DecodeScheduler(cache, config, time.monotonic, submit)
    )


if __name__ == "__main__":
    run_and_exit(main)
