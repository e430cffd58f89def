"""Runs steps on one rank. Nothing here waits for the device, but that a grammar needs the step before."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from transom.checkpoint.spec import ModelSpec
from transom.engine.hardware.arena import allocate_arena
from transom.engine.hardware.host import HostMemory
from transom.engine.sampling.sampler import Sampler
from transom.engine.sampling.scores import OutputScores, Scores, score_prompt
from transom.engine.step.batch import Batch, Shape, pack
from transom.engine.step.drafter import Drafter
from transom.engine.step.graph_plan import GraphPlan
from transom.engine.step.graphs import Graphs
from transom.engine.step.numbers import Numbers, numbers_of
from transom.engine.step.slots import FULL, WINDOW, Slots
from transom.kernels.device import choose_kv_dtype, download, mark, upload
from transom.kernels.paged import layer_views
from transom.kernels.reference import Kernels
from transom.kv.frames import ArenaSize
from transom.models.layers import Decoder, StepInputs
from transom.settings.engine import USUAL_ROWS, EngineConfig
from transom.settings.limits import SchedulerConfig
from transom.wire.media import PAGE_ROWS
from transom.wire.messages import Score
from transom.wire.work import Note, Outline, Row, Step, StepResult

if TYPE_CHECKING:  # a bare GPU box has no llguidance
    from transom.engine.sampling.guides import Guides


class _Sampled(NamedTuple):
    tokens: Callable[[], list[list[int]]]  # a line for each row that samples
    scores: Callable[[], dict[int, list[Score]]]  # by slot, as are the errors
    errors: dict[int, str]


class ModelRunner:
    """Owns the KV bytes of this rank's heads, which are all that `spec` counts."""

    def __init__(
        self,
        model: Decoder,
        kernels: Kernels,
        spec: ModelSpec,
        sizes: ArenaSize,
        limits: SchedulerConfig,
        config: EngineConfig,
    ) -> None:
        self.model, self._domains = model, config.dp
        self.device = device = model.embedding.table.device
        dtype = choose_kv_dtype(config.kv_dtype, model.embedding.dtype)
        self.arena, self.pools = allocate_arena(
            spec, config.page_size, dtype, sizes, partial(torch.empty, dtype=dtype, device=device)
        )
        full_layers = layer_views(self.pools["full"], spec.full, config.page_size)
        window_layers = layer_views(self.pools["window"], spec.windowed, config.page_size)
        self.embeddings = torch.empty(limits.embedding_pages, 1, PAGE_ROWS, spec.hidden_size, device=device)
        self._kv = [(window_layers if slot.windowed else full_layers)[slot.place] for slot in spec.kv_slots]
        self._kernels, self._full_layers, self._full_heads = kernels, full_layers, spec.full.query_heads
        self._sees_images = [
            shape.sees_whole_images and limits.embedding_pages > 0 for shape in (spec.full, spec.windowed)
        ]
        self.host = HostMemory(self.pools, spec, config.page_size, limits.host_sizes, kernels)
        self._slots = Slots(
            limits.max_running, limits.max_context, config.page_size, spec.draft_layers, device
        )
        self._sampler = Sampler(kernels, limits.max_running, spec.vocab_size, device, model.head.group)
        draft_kv = self._kv[len(model.blocks) :]
        self._drafter = Drafter(model, kernels, draft_kv, self._slots, config) if draft_kv else None
        self._most_lines = USUAL_ROWS * (1 + spec.draft_layers)
        self._graphs: Graphs | None = None
        self.guides: Guides | None = None  # only a domain's first rank needs them, as its tokens prevail

    def capture_graphs(self, plan: GraphPlan) -> None:
        def forward(batch: Batch) -> Tensor:
            return self._forward(batch, batch.live(), wants_output=plan.samples)

        self._graphs = Graphs(self.model, forward, self._drafter, self._slots.spare, plan)

    @torch.inference_mode()
    def launch(
        self, step: Step, outlines: Sequence[Outline] = (), *, replay: bool = True
    ) -> Callable[[], StepResult]:
        """Queue the step on the device. The returned function waits for its result."""
        rows, outlines = step.rows, outlines or [step.outline()] * self._domains
        domain_tokens, depth = [outline.tokens for outline in outlines], self._depth(rows)
        graph, recorded = None, False
        if self._graphs and replay and depth is None:
            known, graph = self._graphs.count, self._graphs.choose(outlines)
            recorded = self._graphs.count > known
        own = outlines[0] if self._domains == 1 else step.outline()
        shape = graph.batch.shape if graph else Shape.of(own, domain_tokens)
        numbers = numbers_of(rows)
        unusual = [rows[place] for place in (numbers["is_usual"] == 0).nonzero()[0].tolist()]
        packed = upload(pack(rows, numbers, shape, domain_tokens, self._slots.spare), np.int64, self.device)
        self._slots.add_pages(unusual)
        if graph:
            graph.packed.copy_(packed)
            graph.forward()
            batch, states = graph.batch, graph.states[: own.tokens]
        else:
            batch = Batch(packed, shape)
            wants_output = any(row.sampling or row.scoring for row in rows)
            states = self._forward(batch, batch.live() if self._domains > 1 else None, wants_output, depth)

        prompts = self._score_prompts(rows, states) if any(row.scoring for row in unusual) else {}
        unsampled = [row for row in unusual if not row.sampling]
        sampling = [row for row in rows if row.sampling] if unsampled else rows
        sampled = self._sample(sampling, numbers, batch, states)
        if self._drafter and rows:
            if unsampled:
                self._slots.look_ahead(unsampled)
            if graph:
                graph.draft[step.drafting]()
            else:
                self._drafter(batch, states, drafting=step.drafting)
        if self.guides:
            self.guides.follow(sampling, sampled.tokens, self._slots.upcoming)
        ended = mark(self.device)

        def result() -> StepResult:
            ended.block_thread()
            scores, errors = sampled.scores(), sampled.errors
            return StepResult(
                _by_row(rows, sampled.tokens()),
                [
                    Note(
                        number, scores.get(row.slot, ()), prompts.get(row.slot, list)(), errors.get(row.slot)
                    )
                    for number, row in enumerate(rows if prompts or scores or errors else ())
                    if row.scoring or row.slot in scores or row.slot in errors
                ],
                replayed=graph is not None,
                rows_beside=sum(outline.rows for outline in outlines) - len(rows),
                recorded=recorded,
            )

        return result

    def _depth(self, rows: Sequence[Row]) -> int | None:
        """Early in a rebuild, a step may skip layers, which gains more than a graph does."""
        if self._domains > 1 or not rows or any(row.depth is None for row in rows):
            return None
        return max(row.depth or 0 for row in rows)

    def _forward(
        self, batch: Batch, live: Tensor | None, wants_output: bool, depth: int | None = None
    ) -> Tensor:
        if not batch.shape.tokens:
            if live is not None and len(live):
                self.model.serve_experts(live)
            return torch.empty(0)
        media = None
        if batch.shape.takes_media:
            media = batch.media_rows >= 0, self.embeddings.flatten(0, 2)[batch.media_rows.clamp(min=0)]
        # Draft layers read the output, and other domains need this rank's experts in every layer.
        wants_output = wants_output or self._drafter is not None or self._domains > 1
        full, window = self._slots.resolve(batch, self._kernels)
        if self._full_layers:
            dtype = self.model.embedding.dtype
            full = self._kernels.find_prefixes(full, self._full_layers[0], self._full_heads, dtype)
        # Prompts without an image take the same path, so the warm-up has compiled the one kernel for both.
        if batch.shape.prompt_rows and any(self._sees_images):
            ahead = batch.rest_of_image.int()
            full = replace(full, lookahead=ahead) if self._sees_images[FULL] else full
            window = replace(window, lookahead=ahead) if self._sees_images[WINDOW] else window
        views = (batch.tokens, batch.positions, full, window)
        return self.model(StepInputs(*views, live, wants_output, depth, media), self._kv)

    def _logits(self, states: Tensor) -> Tensor:
        return self.model.head(self.model.norm(states))

    def _score_prompts(self, rows: Sequence[Row], states: Tensor) -> dict[int, Scores]:
        return {
            row.slot: score_prompt(row, states[start:], self._logits)
            for row, start in _with_starts(rows)
            if row.scoring
        }

    def _sample(self, sampling: Sequence[Row], numbers: Numbers, batch: Batch, states: Tensor) -> _Sampled:
        """`numbers` are those of all the step's rows."""
        if not sampling:
            return _Sampled(list, dict, {})
        if len(sampling) == len(states):  # each row is one token, so its lines need no picking out
            slots, firsts = batch.slots[: len(sampling)], batch.positions[: len(sampling)]
            positions, drafts = firsts, None
        else:
            lines, by_row, slots = _pick_lines(numbers, self.device)
            states, positions, firsts = states[lines], batch.positions[lines], batch.positions[by_row[:, 0]]
            drafts = batch.tokens[by_row[:, 1:]] if by_row.shape[1] > 1 else None
        if len(states) <= self._most_lines:
            return self._draw(sampling, slots, firsts, drafts, states, positions)
        pieces = [  # as all their logits would take gigabytes
            self._draw(
                *(sampling[some], slots[some], firsts[some], None if drafts is None else drafts[some]),
                *(states[own], positions[own]),
            )
            for some, own in _in_pieces(sampling, self._most_lines)
        ]
        return _Sampled(
            lambda: [line for piece in pieces for line in piece.tokens()],
            lambda: {slot: scores for piece in pieces for slot, scores in piece.scores().items()},
            {slot: error for piece in pieces for slot, error in piece.errors.items()},
        )

    def _draw(
        self,
        rows: Sequence[Row],
        slots: Tensor,
        firsts: Tensor,
        drafts: Tensor | None,
        states: Tensor,
        positions: Tensor,
    ) -> _Sampled:
        """`states` and `positions` go by line of logits, and the others by row."""
        logits = self._logits(states)
        asks = [row for row in rows if row.sampling and row.sampling.logprobs is not None]
        scores = OutputScores(rows, logits) if asks else None
        masks, errors = self.guides.masks(rows) if self.guides else ({}, {})
        sampled = self._sampler(logits, rows, positions, drafts, masks)
        self._slots.feed_back(slots, firsts, sampled)
        return _Sampled(download(sampled), scores.of(sampled) if scores else dict, errors)


def _pick_lines(numbers: Numbers, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For the rows that sample: the tokens that get logits, the same padded by row, and the slots."""
    ends, numbers = numbers["count"].cumsum()[numbers["samples"] > 0], numbers[numbers["samples"] > 0]
    drafts = numbers["drafts"][:, None]
    depths = np.arange(1 + drafts.max())
    by_row = ends[:, None] - 1 - drafts + np.minimum(depths, drafts)
    parts = [by_row[depths <= drafts], by_row.ravel(), numbers["slot"]]
    lines, padded, slots = upload(np.concatenate(parts), np.int64, device).split([*map(len, parts)])
    return lines, padded.view(by_row.shape), slots


def _in_pieces(rows: Sequence[Row], most_lines: int) -> Iterator[tuple[slice, slice]]:
    """Runs of rows, each with its lines."""
    starts, first = [*accumulate((1 + row.drafts for row in rows), initial=0)], 0
    while first < len(rows):
        stop = max(first + 1, bisect_right(starts, starts[first] + most_lines) - 1)
        yield slice(first, stop), slice(starts[first], starts[stop])
        first = stop


def _by_row(rows: Sequence[Row], lines: list[list[int]]) -> list[list[int]]:
    if lines and len(lines[0]) > 1:
        lines = [line if line[-1] >= 0 else line[: line.index(-1)] for line in lines]
    if len(lines) == len(rows):
        return lines
    remaining = iter(lines)
    return [next(remaining) if row.sampling else [] for row in rows]


def _with_starts(rows: Sequence[Row]) -> Iterator[tuple[Row, int]]:
    """Each row with the place of its first token in the step."""
    return zip(rows, accumulate((len(row.tokens) + row.drafts for row in rows), initial=0), strict=False)
