"""The prefill worker's engine process. Its NIXL agent is passive: decoders do the reading."""

import time

from transom.scheduler.prefill import PrefillScheduler
from transom.serving.engine_process import EngineProcess, run_and_exit


def main() -> None:
    process = EngineProcess("prefill")
    engine = process.engine
    scheduler = PrefillScheduler(engine.cache, engine.scheduler_config, time.monotonic)
    loop = process.make_loop(scheduler)
    process.run(scheduler, loop.turn, loop.deliver)


if __name__ == "__main__":
    run_and_exit(main)
