"""What a rank does before it takes requests: check its kernels, compile them, and run its largest step."""

import torch

from transom.checkpoint.spec import ModelSpec
from transom.engine.runner import ModelRunner
from transom.errors import SetupError
from transom.kernels.check import check_attention
from transom.kernels.check_products import check_products
from transom.kernels.device import choose_kv_dtype
from transom.kernels.paged import MAX_DECODE_TOKENS
from transom.kernels.reference import Kernels
from transom.kernels.triton.tuning import WARM_UP_TOKENS
from transom.kv.layout import POOLS
from transom.settings.engine import EngineConfig
from transom.settings.limits import SchedulerConfig
from transom.wire.messages import Sampling
from transom.wire.work import NO_PAGES, Copy, Row, Scoring, Step

_MOST_LOGPROBS = 20
_EVERY_OPTION = Sampling(
    max_tokens=2,
    temperature=1.0,
    top_k=50,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.1,
    presence_penalty=0.1,
    frequency_penalty=0.1,
    min_tokens=1,
    stop_token_ids=(0,),
    logit_bias=((1, 1.0),),
    logprobs=_MOST_LOGPROBS,
)


def check_kernels(
    kernels: Kernels, spec: ModelSpec, config: EngineConfig, dtype: torch.dtype, device: torch.device
) -> None:
    kv_dtype = choose_kv_dtype(config.kv_dtype, dtype)
    try:
        check_products(kernels, dtype, device, codings=spec.codings, has_experts=spec.counts.experts > 1)
        for shape in (spec.full, spec.windowed):
            if shape.layers:
                check_attention(kernels, shape, config.page_size, dtype, kv_dtype, device)
    except AssertionError as error:
        raise SetupError(f"the {kernels.name} kernels give wrong results on {device}: {error}") from error


def warm_up(runner: ModelRunner, limits: SchedulerConfig, *, samples: bool) -> None:
    """Run a step for every compiled variant. On a GPU, the allocator then holds all that a step can need.

    Page 0 is still unclaimed, and stands for every page.
    """
    for pool in POOLS:
        if getattr(limits.host_sizes, pool):
            runner.host.copy(Copy(pool, [0], [0], upward=True))
    drafts = len(runner.model.draft_layers) if samples else 0
    steps = [[1]]
    if runner.device.type == "cuda":
        steps += [[MAX_DECODE_TOKENS], [MAX_DECODE_TOKENS + 1]]  # the other tilings of attention
        steps += [_spread(min(count, limits.most_prompt_tokens), limits) for count in WARM_UP_TOKENS]
        # The head and the draft layers see a line for each row, however long the rows are.
        steps += [[1] * min(count, limits.max_running) for count in WARM_UP_TOKENS]
        steps.append(_largest_step(limits, 1 + len(runner.model.draft_layers)))
    for counts in reversed(steps):  # the largest first, so that the others fit in the memory that it leaves
        rows = [_row(slot, count, drafts, limits, samples) for slot, count in enumerate(sorted(counts))]
        runner.launch(Step(rows, drafting=samples), replay=False)()
    if samples and runner.device.type == "cuda":  # guesses give the head more lines than there are rows
        most = min(
            limits.max_running * MAX_DECODE_TOKENS, limits.chunk_size + limits.max_running * (1 + drafts)
        )
        for lines in sorted({most, *(min(count, most) for count in WARM_UP_TOKENS)}, reverse=True):
            runner.launch(Step(_guessing_rows(lines, limits), drafting=True), replay=False)()
    for mixture in runner.model.mixtures:
        mixture.tally.zero_()


def _spread(tokens: int, limits: SchedulerConfig) -> list[int]:
    """As few rows as the context allows."""
    most = limits.max_context
    return [min(most, tokens - start) for start in range(0, tokens, most)][: limits.max_running]


def _largest_step(limits: SchedulerConfig, verify_len: int) -> list[int]:
    """Every slot verifies, and a whole chunk comes on top."""
    counts, chunk = [], limits.most_prompt_tokens
    for _ in range(limits.max_running):
        counts.append(min(limits.max_context, verify_len + chunk))
        chunk -= max(0, counts[-1] - verify_len)
    return counts


def _guessing_rows(lines: int, limits: SchedulerConfig) -> list[Row]:
    """With that many lines of logits together."""
    slots = min(lines, limits.max_running)
    counts = [min((lines + slot) // slots, limits.max_context) for slot in range(slots)]
    return [_row(slot, count, count - 1, limits, True) for slot, count in enumerate(counts)]


def _row(slot: int, count: int, drafts: int, limits: SchedulerConfig, samples: bool) -> Row:
    """It asks for everything that costs memory. Its drafts are among its `count` tokens."""
    drafts = drafts if count > drafts else 0
    tokens = [0] * (count - drafts)
    row = Row(slot, 0, tokens, NO_PAGES, NO_PAGES, 0, 0, None, len(tokens), None, drafts=drafts)
    if limits.embedding_pages and len(tokens) > 1:
        row.media_tokens = row.media_rows = [0]
    if samples:
        row.sampling, row.history = _EVERY_OPTION, tokens
        row.scoring = Scoring(0, tokens[1:], _MOST_LOGPROBS) if len(tokens) > 1 else None
    return row
