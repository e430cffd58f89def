"""A process that runs calls for its parent, and is replaced when one fails, crashes or hangs."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from transom.errors import SetupError

T = TypeVar("T")

START_SECONDS = 60  # added to a new process's first call, which imports PyTorch
EXIT_SECONDS = 10
ERROR_CHARACTERS = 1500


class CallError(Exception):
    """The call gave no result. The message says why."""


class OutOfTimeError(Exception):
    """The time for all calls ran out, which says nothing about this one."""


class Worker:
    def __init__(self, **variables: str) -> None:
        self._variables = variables
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, function: Callable[..., T], *arguments: object, seconds: float, until: float) -> T:
        """The call has hung after `seconds`, and is abandoned at the monotonic time `until`."""
        left = until - time.monotonic()
        if left <= 0:
            raise OutOfTimeError
        if self._running is None:
            self._running, seconds = self._start(), seconds + START_SECONDS
        process, pipe = self._running
        try:
            pipe.send((function, arguments))
            answer: tuple[T, str | None] | None = pipe.recv() if pipe.poll(min(seconds, left)) else None
        except (EOFError, OSError):
            process.join(1)
            self.close()
            raise CallError(f"crashed with status {process.exitcode}") from None
        if answer is not None and answer[1] is None:
            return answer[0]
        self.close()  # a bad kernel may have spoilt the CUDA context, or other tensors
        if answer is not None:
            raise CallError(answer[1])
        raise CallError(f"hung for {seconds:.0f} s") if seconds < left else OutOfTimeError

    def close(self) -> None:
        if self._running is not None:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join(EXIT_SECONDS)
            pipe.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._variables), daemon=True)
        process.start()
        theirs.close()
        return process, ours


def _serve(pipe: Connection, variables: dict[str, str]) -> None:
    os.environ.update(variables)  # before the first call's module is imported
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        answer: tuple[Any, str | None]
        try:
            answer = function(*arguments), None
        except SetupError as error:
            answer = None, str(error)
        except Exception as error:
            traceback.print_exc()
            answer = None, f"{type(error).__name__}: {error}"[:ERROR_CHARACTERS]
        pipe.send(answer)
