# mypy: disable-error-code="untyped-decorator"
"""Where things lie in a step's plan of shared prefixes, which is one int32 tensor that starts as zeros."""

import triton
import triton.language as tl

from transom.kernels.paged import MAX_DECODE_TOKENS

# A program takes in the whole batch as one vector. Larger batches fill a card without splitting,
# and their later requests share nothing.
MAX_REQUESTS = tl.constexpr(512)
MAX_BLOCKS = MAX_REQUESTS
_REQUESTS, _TOKENS = MAX_REQUESTS.value, MAX_REQUESTS.value * MAX_DECODE_TOKENS


def _arrays(start: int, length: int, count: int) -> list[tl.constexpr]:
    return [tl.constexpr(start + length * each) for each in range(count + 1)]


# By request: the pages that it would best share, the keys' worth of reads that this saves it, its group's
# leader, the keys that it has in common with the leader, and at last the keys that it does share.
DEPTH, SAVED, LEADER, COMMON, SKIPPED, _END = _arrays(0, _REQUESTS, 5)
# The sharing tokens stand in a line, group by group, with the longest sharers first. By place in that line:
TOKEN, TOKEN_KEYS, TOKEN_TABLE_ROW, _END = _arrays(_END.value, _TOKENS, 3)
# By block of the line, which is as many tokens as fill a program's rows. Some blocks are empty.
BLOCK_START, BLOCK_TOKENS, _END = _arrays(_END.value, MAX_BLOCKS.value, 2)
# By token of the step: its first partial result, the distance to its next, and how many it has.
FIRST_PART, PART_STRIDE, PARTS, _END = _arrays(_END.value, _TOKENS, 3)
# A task is one split of a block. After their count, each has these fields.
TASK_COUNT, TASKS = _END, tl.constexpr(_END.value + 1)
TASK_FIELDS = tl.constexpr(4)  # its block, its split, the block's splits, and its first partial result


def plan_size(shared_slots: int) -> int:
    return int(TASKS.value + TASK_FIELDS.value * (MAX_BLOCKS.value + shared_slots))


@triton.jit
def skipped_keys(plan: tl.tensor, planned: tl.tensor, request: tl.tensor) -> tl.tensor:
    """The keys that the request leaves to its group. The plan covers only the first `planned` requests."""
    return tl.load(plan + SKIPPED + request, request < planned, other=0)
