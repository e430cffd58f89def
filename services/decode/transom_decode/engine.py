"""The decode worker's engine process, which also reads KV from prefill workers."""

import time

from transom.engine.loop import EngineLoop
from transom.scheduler.decode import DecodeScheduler
from transom.serving.engine_process import EngineProcess, run_and_exit, start_vital_thread
from transom.transport.reader import PageReader
from transom.wire.messages import Message, WorkerInfo


def main() -> None:
    process = EngineProcess("decode")
    engine = process.engine
    reader = PageReader(process.agent, lambda ended: loop.deliver("", ended))
    scheduler = DecodeScheduler(engine.cache, engine.scheduler_config, time.monotonic, reader.submit)
    loop: EngineLoop = process.make_loop(scheduler)
    start_vital_thread(reader.run)

    def deliver(sender: str, message: Message) -> None:
        if isinstance(message, WorkerInfo) and message.engine:
            reader.introduce(sender, message.engine.ranks)
        else:
            loop.deliver(sender, message)

    process.run(scheduler, loop.turn, deliver)


if __name__ == "__main__":
    run_and_exit(main)
