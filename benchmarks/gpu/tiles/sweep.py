"""The order of a sweep's work. Nothing compiles in other processes while kernels are timed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, zip_longest
from queue import SimpleQueue

from benchmarks.gpu.tiles.compiling import find_flaw
from benchmarks.gpu.tiles.results import Candidate, Results
from benchmarks.gpu.tiles.suites import Suite
from benchmarks.gpu.tiles.timing import time_kernels, time_peers
from benchmarks.gpu.tiles.worker import CallError, OutOfTimeError, Worker
from transom.kernels.triton.tuning import Card

MAX_COMPILERS = 16
COMPILING_SHARE, PEERS_SHARE = 0.45, 0.3  # the most that each takes of the time left when it starts
# After this long a call has hung. A rival to an entry in force finds its operands and libraries ready.
CALL_SECONDS, RIVAL_SECONDS = 90, 20


class Sweep:
    def __init__(self, suite: Suite, card: Card, timer: Worker, results: Results, until: float) -> None:
        self._suite, self._card, self._timer, self._results, self._until = suite, card, timer, results, until
        contests = suite.contests_for(card)
        self._workloads = {contest.entry: contest.workloads for contest in contests}
        # Entries take turns, so that when time runs out each has had its likeliest candidates.
        queues = [[Candidate(c.entry, tiling) for tiling in c.candidates(card)] for c in contests]
        self._candidates = [candidate for turn in zip_longest(*queues) for candidate in turn if candidate]

    def run(self) -> None:
        results = self._results
        sound = self._compile()
        with suppress(OutOfTimeError):
            for candidate in filter(results.is_in_force, self._candidates):
                self._time(candidate)
            self._time_untuned()
            self._time_peers()
            for candidate in sound:
                if not results.is_in_force(candidate):
                    self._time(candidate)
        if untimed := [entry for entry in self._workloads if not results.has_timed(entry)]:
            results.fail(f"these entries in force were not timed: {', '.join(untimed)}")

    def _compile(self) -> list[Candidate]:
        until, count = self._after(COMPILING_SHARE), min(len(os.sched_getaffinity(0)), MAX_COMPILERS)
        idle: SimpleQueue[Worker] = SimpleQueue()
        for _ in range(count):
            idle.put(Worker(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"))

        def compile_one(candidate: Candidate) -> str | None:
            arguments = (candidate.entry, self._workloads[candidate.entry], self._suite.dtype)
            card, worker = self._card_with(candidate), idle.get()
            try:
                return worker.call(find_flaw, card, *arguments, seconds=CALL_SECONDS, until=until)
            finally:
                idle.put(worker)

        sound, pool = [], ThreadPoolExecutor(count)
        try:
            for candidate, future in [(c, pool.submit(compile_one, c)) for c in self._candidates]:
                try:
                    if flaw := future.result():
                        self._results.flawed(candidate, flaw)
                    else:
                        sound.append(candidate)
                except CallError as error:
                    self._results.broken(candidate, f"did not compile: {error}")
                except OutOfTimeError:
                    pass
        finally:
            pool.shutdown(cancel_futures=True)
            for _ in range(count):
                idle.get().close()
        print(f"{len(sound)} of {len(self._candidates)} candidates compiled well and in time", flush=True)
        return sound

    def _time(self, candidate: Candidate) -> None:
        arguments = (self._card_with(candidate), self._workloads[candidate.entry], self._suite.dtype)
        seconds = CALL_SECONDS if self._results.is_in_force(candidate) else RIVAL_SECONDS
        try:
            timings = self._timer.call(time_kernels, *arguments, seconds=seconds, until=self._until)
            self._results.timed(candidate, timings)
        except CallError as error:
            self._results.broken(candidate, str(error))

    def _time_untuned(self) -> None:
        arguments = (self._card, self._suite.untuned, self._suite.dtype)
        try:
            timings = self._timer.call(time_kernels, *arguments, seconds=CALL_SECONDS, until=self._until)
            self._results.timed(None, timings)
        except CallError as error:
            self._results.fail(f"the kernels without an entry: {error}")

    def _time_peers(self) -> None:
        until = self._after(PEERS_SHARE)
        for workload in dict.fromkeys(chain(*self._workloads.values(), self._suite.untuned)):
            if time.monotonic() > until:
                self._results.peer(workload.label, "every peer", "", "the peers' time ran out")
                continue
            try:
                arguments = (workload, self._suite.dtype)
                outcomes = self._timer.call(time_peers, *arguments, seconds=CALL_SECONDS, until=self._until)
            except CallError as error:
                outcomes = [("every peer", "", str(error))]
            for outcome in outcomes:
                self._results.peer(workload.label, *outcome)

    def _card_with(self, candidate: Candidate) -> Card:
        return self._card._replace(own_tables=self._card.tables.with_entry(*candidate))

    def _after(self, share: float) -> float:
        now = time.monotonic()
        return now + share * (self._until - now)
