"""Work whose end or failure is the end of an engine process."""

import logging
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

from transom.errors import SETUP_EXIT_STATUS, SetupError

logger = logging.getLogger(__name__)


class RankLost(Exception):
    pass


def start_vital_thread(function: Callable[[], object]) -> None:
    threading.Thread(target=run_and_exit, args=(function,), daemon=True).start()


def start_vital_queue(prepare: Callable[[], object]) -> Callable[[Callable[[], object]], None]:
    """A thread that calls `prepare`, and then, in order, whatever is given to the returned function."""
    queue: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def work() -> None:
        prepare()
        while True:
            queue.get()()

    start_vital_thread(work)
    return queue.put


def run_and_exit(function: Callable[[], object]) -> NoReturn:
    """End the whole process when `function` does, skipping the teardown in which NIXL crashes."""
    status = 0
    try:
        function()
    except (SetupError, RankLost) as error:
        logger.error("%s", error)
        status = SETUP_EXIT_STATUS if isinstance(error, SetupError) else 1
    except (BrokenPipeError, ConnectionResetError):
        pass  # the front has gone
    except BaseException:
        logger.exception("the engine failed")
        status = 1
    sys.stderr.flush()
    os._exit(status)
