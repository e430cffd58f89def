"""A prefill worker's engine process. Decoders read its KV, and it reads embeddings from encoders."""

import time

from transom.scheduler.prefill import PrefillScheduler
from transom.serving.engine_process import EngineProcess
from transom.serving.vital import run_and_exit


def main() -> None:
    EngineProcess("prefill").run(lambda cache, config, _: PrefillScheduler(cache, config, time.monotonic))


if __name__ == "__main__":
    run_and_exit(main)
