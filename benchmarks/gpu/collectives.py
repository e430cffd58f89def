"""Each collective that a model uses, recorded in a graph and replayed: NCCL on up to 8 GPUs, or gloo."""

import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from benchmarks.gpu.machine import Machine
from transom.kernels.device import choose_device, cuda_recorder, use_in_this_thread

_MOST_RANKS, _LINES, _WIDTH = 8, 32, 4096


def run_rank(rank: int, ranks: int, meeting: str, machine: Machine) -> None:
    device, backend = choose_device(machine.device.type, rank), "gloo" if machine.toy else "nccl"
    use_in_this_thread(device)
    dist.init_process_group(backend, f"file://{meeting}", timedelta(seconds=60), world_size=ranks, rank=rank)
    x, out = torch.zeros(2, _LINES, _WIDTH, dtype=torch.bfloat16, device=device)

    def exchange() -> None:
        """Not through the models' `Group`, which calls nothing when it has one rank."""
        summed, gathered = x.clone(), x.new_empty(ranks * _LINES, _WIDTH)
        dist.all_reduce(summed)
        dist.all_gather_into_tensor(gathered, summed)
        dist.reduce_scatter_tensor(out, gathered)
        dist.broadcast(out, 0)

    replay = exchange if machine.toy else cuda_recorder(device)(exchange)
    for value in (1, 2):  # exact in bfloat16
        x.fill_(value)
        replay()
        torch.testing.assert_close(out, torch.full_like(out, value * ranks * ranks), rtol=0, atol=0)
    seconds = min(machine.seconds(replay) for _ in range(10))
    if not rank:
        machine.record("collectives", backend=backend, ranks=ranks, replay_us=round(1e6 * seconds))
    dist.barrier()
    os._exit(0)  # NCCL does not close while a graph holds it


def main() -> None:
    machine, _ = Machine.from_command_line()
    ranks = 2 if machine.toy else min(_MOST_RANKS, torch.cuda.device_count())
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    with tempfile.TemporaryDirectory() as folder:
        spawn(run_rank, (ranks, f"{folder}/meeting", machine), ranks)


if __name__ == "__main__":
    main()
