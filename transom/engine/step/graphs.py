"""Steps as CUDA graphs or a CPU's recordings. A step is padded to the cheapest shape that holds it."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from transom.engine.step.batch import Batch, Shape, pack
from transom.engine.step.drafter import Drafter
from transom.engine.step.graph_plan import GraphPlan
from transom.engine.step.numbers import numbers_of
from transom.kernels.device import upload
from transom.models.layers import Decoder
from transom.wire.work import Outline


@dataclass(frozen=True, slots=True)
class Graph:
    """The sampler runs between `forward` and `draft`, since its work varies with the requests."""

    packed: Tensor
    batch: Batch
    states: Tensor
    forward: Callable[[], object]
    draft: dict[bool, Callable[[], object]]  # by whether it guesses, or only writes KV


class Graphs:
    """All graphs write their states to one buffer, so none keeps memory of the pool that they share."""

    def __init__(
        self,
        model: Decoder,
        forward: Callable[[Batch], Tensor],
        drafter: Drafter | None,
        spare_slot: int,
        plan: GraphPlan,
    ) -> None:
        self._forward, self._drafter, self._spare_slot, self._plan = forward, drafter, spare_slot, plan
        table = model.embedding.table
        self._states = table.new_empty(plan.shapes[-1].tokens, table.shape[1], dtype=model.embedding.dtype)
        # The largest first, so that the others fit in the memory that it leaves.
        self._graphs = {shape: self._capture(shape) for shape in reversed(plan.shapes) if not plan.is_lazy}

    @property
    def count(self) -> int:
        return len(self._graphs)

    def choose(self, outlines: Sequence[Outline]) -> Graph | None:
        """Every rank of every cache domain chooses alike."""
        shapes, tokens = self._plan.shapes, max(outline.tokens for outline in outlines)
        for shape in shapes[bisect_left(shapes, tokens, key=attrgetter("tokens")) :]:
            if not tokens or shape.tokens > self._plan.most_padding * tokens:
                break
            if all(map(shape.holds, outlines)):
                if shape not in self._graphs:
                    self._graphs[shape] = self._capture(shape)
                return self._graphs[shape]
        return None

    @torch.inference_mode()
    def _capture(self, shape: Shape) -> Graph:
        only_padding = pack(
            [], numbers_of([]), shape, [0] * shape.domains, self._spare_slot
        )  # which writes nothing
        packed, record = upload(only_padding, np.int64, self._states.device), self._plan.record
        batch, states = Batch(packed, shape), self._states[: shape.tokens]
        forward, draft = record(lambda: states.copy_(self._forward(batch))), {}
        if self._drafter:
            for guesses in {False, self._plan.samples}:
                draft[guesses] = record(partial(self._drafter, batch, states, drafting=guesses))
        return Graph(packed, batch, states, forward, draft)
