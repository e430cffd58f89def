"""Times reads of scattered KV pages between two processes on one GPU, as a hand-over makes them."""

import multiprocessing
import os
import random
import statistics
import sys
import threading
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue

import torch
from torch import Tensor

from benchmarks.gpu.machine import Machine
from transom.kernels.device import use_in_this_thread
from transom.transport.agent import Agent
from transom.transport.reader import PageReader
from transom.vital import run_and_exit
from transom.wire.outcome import Outcome
from transom.wire.work import Introduce, Read

_PAGE_BYTES = 9 * 64 * 320 * 2  # the full layers of a tp-8 rank of MiMo-V2.5
_POOL_PAGES, _READ_PAGES, _REPEATS = 8192, (1, 64, 2048), 3


def start(name: str, machine: Machine) -> tuple[Tensor, Agent, PageReader]:
    """Each page holds its own number."""
    use_in_this_thread(machine.device)
    numbers = torch.arange(64 if machine.toy else _POOL_PAGES, dtype=torch.int32, device=machine.device)
    pool = numbers.view(-1, 1, 1, 1).repeat(1, 1, 1, _PAGE_BYTES // 4)
    machine.finish()
    agent = Agent(name, {"full": pool})
    reader = PageReader(agent, 0, is_source=name == "source")
    threading.Thread(target=reader.run, daemon=True).start()
    return pool, agent, reader


def hold_pages(machine: Machine, reader: Connection) -> None:
    _pool, agent, _ = start("source", machine)
    reader.send(agent.memory)
    reader.poll(None)  # until it has gone
    os._exit(0)


def main() -> None:
    machine, _ = Machine.from_command_line()
    os.environ["UCX_NET_DEVICES"] = "lo"
    context, rng, outcomes = multiprocessing.get_context("spawn"), random.Random(0), SimpleQueue[Outcome]()
    ours, theirs = context.Pipe()
    context.Process(target=hold_pages, args=(machine, theirs)).start()
    theirs.close()
    pool, agent, reader = start("reader", machine)
    reader.introduce(Introduce("source", [ours.recv()]))

    def read(remote: list[int], local: list[int]) -> None:
        reader.submit(Read(0, "source", 0, "full", remote, local), outcomes.put)
        if error := outcomes.get().error:
            sys.exit(error)

    for count in (count for count in _READ_PAGES if count <= len(pool)):
        remote, local = (rng.sample(range(len(pool)), count) for _ in range(2))
        first, *later = (machine.seconds(partial(read, remote, local)) for _ in range(1 + _REPEATS))
        seconds = statistics.median(later)
        machine.record(
            "transfer",
            pages=count,
            first_ms=round(1000 * first, 2),
            ms=round(1000 * seconds, 2),
            gb_per_second=round(count * _PAGE_BYTES / seconds / 1e9, 2),
            transports=sorted(transport.name for transport in agent.transports),
        )
        if any(ends.flatten().tolist() != remote for ends in pool[local].aminmax(dim=-1)):
            sys.exit("the pages arrived changed")


if __name__ == "__main__":
    run_and_exit(main)
