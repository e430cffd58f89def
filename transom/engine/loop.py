"""The step loop. One thread owns the scheduler and never waits for the device, so leases, aborts and
heartbeats are served even in the middle of a long step."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue

from transom.engine.config import STEPS_IN_FLIGHT, TICK_SECONDS
from transom.engine.device import use_in_this_thread
from transom.engine.runner import ModelRunner
from transom.scheduler.core import Scheduler
from transom.scheduler.step import Copy, Ended, SaveEnded, Step, StepResult, StoreCall
from transom.wire.messages import Load, Message

_STEP_LIMIT_SECONDS = 600


class EngineLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        send: Callable[[list[tuple[str, Message]], Load], None],
        call_store: Callable[[StoreCall], None],
    ) -> None:
        self._scheduler, self._runner = scheduler, runner
        self._send, self._call_store = send, call_store
        self._inbox: SimpleQueue[tuple[str, Message | Ended] | None] = SimpleQueue()
        self._launcher = ThreadPoolExecutor(1, "launch", use_in_this_thread, (runner.device,))
        self._waiter = ThreadPoolExecutor(1, "wait")
        self._saver = ThreadPoolExecutor(1, "save", use_in_this_thread, (runner.device,))
        self._saves: deque[Future[SaveEnded]] = deque()
        self._in_flight: deque[Future[StepResult]] = deque()
        self._step_began = self._next_tick = time.monotonic()
        self._sent_load: Load | None = None

    def deliver(self, sender: str, message: Message | Ended) -> None:
        """Safe from any thread."""
        self._inbox.put((sender, message))

    def turn(self) -> None:
        """Wait for a message, a finished step or the next tick, and act on it."""
        scheduler = self._scheduler
        with suppress(Empty):
            item = self._inbox.get(timeout=max(0.0, self._next_tick - time.monotonic()))
            for delivery in [item, *(self._inbox.get() for _ in range(self._inbox.qsize()))]:
                if delivery is not None:
                    scheduler.handle(*delivery)
        while self._saves and self._saves[0].done():
            scheduler.handle("", self._saves.popleft().result())
        now = time.monotonic()
        while self._in_flight and self._in_flight[0].done():
            scheduler.commit(self._in_flight.popleft().result())
            self._step_began = now
        if ticked := now >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            scheduler.tick()
        if not self._in_flight:
            self._step_began = now
        elif now - self._step_began > _STEP_LIMIT_SECONDS:
            raise TimeoutError(f"a step has run for over {_STEP_LIMIT_SECONDS} s")
        while len(self._in_flight) < STEPS_IN_FLIGHT and (step := scheduler.plan()):
            self._launch(step)
        for transfer in scheduler.take_transfers():
            if isinstance(transfer, Copy):
                self._saves.append(self._saver.submit(self._runner.host.save, transfer))
                self._saves[-1].add_done_callback(lambda _: self._inbox.put(None))
            else:
                self._call_store(transfer)

        load, outbox = scheduler.load(), scheduler.take_outbox()
        if ticked or outbox or load != self._sent_load:
            self._sent_load = load
            self._send(outbox, load)

    def _launch(self, step: Step) -> None:
        launched = self._launcher.submit(self._runner.launch, step)
        result = self._waiter.submit(lambda: launched.result()())
        result.add_done_callback(lambda _: self._inbox.put(None))
        self._in_flight.append(result)
