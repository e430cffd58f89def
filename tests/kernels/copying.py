import torch

from transom.kernels.device import allocate_pinned
from transom.kernels.reference import Kernels


def assert_copies_pages(kernels, dtype, device):
    shape = (12, 3, 2, 4100)  # pages, heads, layers, values
    source = allocate_pinned(shape, dtype, device).normal_(generator=torch.Generator().manual_seed(0))
    targets, sources = torch.tensor([[9, 0, 4, 11, 2, 3], [1, 11, 4, 0, 7, 5]], device=device)
    results = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(2)]
    for result, copier in zip(results, (kernels, Kernels()), strict=True):
        copier.copy_pages(result[:, :, 1], targets.clone(), source[:, :, 1], sources.clone())
    assert torch.equal(*results) and results[0][:, :, 1].any() and not results[0][:, :, 0].any()
