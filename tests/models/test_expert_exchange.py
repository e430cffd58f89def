"""What the ranks of --tp and --dp send each other around the experts, over gloo."""

import multiprocessing
import os
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from transom.kernels.operands import Routing
from transom.kernels.reference import Kernels
from transom.models import parallel
from transom.models.moe import MixtureOfExperts
from transom.models.parallel import Group, Mesh

RANKS, EXPERTS, HIDDEN, WIDTH = 6, 12, 16, 8
# For each tp: the span, and each domain's tokens as (real, with a graph's padding).
STEPS = {
    3: [(6, [(6, 6), (5, 6)]), (7, [(2, 2), (7, 7)]), (1, [(1, 1), (0, 0)]), (8, [(0, 0), (3, 8)])],
    2: [(4, [(4, 4), (0, 0), (1, 1)]), (5, [(5, 5), (3, 5), (4, 4)])],
    1: [(3, [(3, 3), (0, 0), (1, 3), (2, 2), (0, 0), (3, 3)])],
}


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def mixture(mesh):
    own, kernels = mesh.world.share(EXPERTS), Kernels()
    routing = Routing(
        seeded(EXPERTS, HIDDEN), torch.zeros(EXPERTS), 3, True, 1.0, torch.zeros(EXPERTS).long()
    )
    up, down = seeded(EXPERTS, 2 * WIDTH, HIDDEN)[own] / 4, seeded(EXPERTS, HIDDEN, WIDTH)[own] / 4
    experts = kernels.experts(up, down, own.start, torch.float32)
    return MixtureOfExperts(kernels.router(routing), routing.tally, experts, mesh)


def run_step(mesh, span, domains):
    """Compare with one rank that has every expert, and count the bytes between domains."""
    tokens = seeded(len(domains), span, HIDDEN)
    live = torch.arange(span) < torch.tensor(domains)[:, :1]
    tokens[~live] = torch.nan
    whole, part = mixture(Mesh()), mixture(mesh)
    expected = whole(tokens.flatten(0, 1), 2 * tokens.flatten(0, 1), live.flatten()).view_as(tokens)
    real, padded = domains[mesh.data.rank]
    x = tokens[mesh.data.rank, :padded]
    with (
        patch.object(parallel, "_all_gather", wraps=parallel._all_gather) as gather,
        patch.object(parallel, "_reduce_scatter", wraps=parallel._reduce_scatter) as scatter,
    ):
        output = part(x, 2 * x, live.flatten())
    assert output.shape == x.shape and torch.equal(part.tally, whole.tally)
    torch.testing.assert_close(output[:real], expected[mesh.data.rank, :real])
    return [
        sum(call.args[1].nbytes for call in spy.call_args_list if call.kwargs["group"] is mesh.data.handle)
        for spy in (gather, scatter)
    ]


def run_rank(rank, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{meeting}", timeout, RANKS, rank)
    for tp, steps in STEPS.items():
        grid = torch.arange(RANKS).view(-1, tp)
        tensor, data = (dist.new_subgroups_by_enumeration(x.tolist(), timeout)[0] for x in (grid, grid.T))
        mesh = Mesh(Group(rank % tp, tp, tensor), Group(rank // tp, RANKS // tp, data))
        for span, domains in steps:
            slice_bytes = -(-span // tp) * HIDDEN * 4
            assert run_step(mesh, span, domains) == [slice_bytes, len(domains) * slice_bytes]
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.long
def test_each_rank_sends_only_its_slice_between_domains(tmp_path):
    multiprocessing.set_forkserver_preload(["torch", __name__])  # imported once for all ranks
    torch.multiprocessing.start_processes(run_rank, (tmp_path / "meeting",), RANKS, start_method="forkserver")
