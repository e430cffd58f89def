# mypy: disable-error-code="untyped-decorator"
"""Gathers scattered pages, straight from pinned host memory."""

import triton
import triton.language as tl

BLOCK, WARPS = 4096, 8
# The bus is the limit, and a few programs fill it. More would only keep the model's kernels waiting.
PROGRAMS = 16


@triton.jit(do_not_specialize=["runs", "heads"])
def copy_kernel(
    target: tl.tensor,
    target_pages: tl.tensor,
    source: tl.tensor,
    source_pages: tl.tensor,
    runs: int,
    heads: int,
    page_stride: int,
    head_stride: int,
    run_length: int,
    block: tl.constexpr,
) -> None:
    """A run is one head of one page."""
    for run in range(tl.program_id(0), runs, tl.num_programs(0)):
        head_offset = tl.cast(run % heads, tl.int64) * head_stride
        read = source + tl.load(source_pages + run // heads) * page_stride + head_offset
        write = target + tl.load(target_pages + run // heads) * page_stride + head_offset
        for start in range(0, run_length, block):
            offsets = start + tl.arange(0, block)
            tl.store(write + offsets, tl.load(read + offsets, offsets < run_length), offsets < run_length)
