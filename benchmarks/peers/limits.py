"""The rate that no server can pass on a workload, from the model's shape and the machine's peaks."""

from benchmarks.peers.machine import Peaks
from benchmarks.peers.workloads import GREEDY, Workload
from transom.checkpoint.spec import ModelSpec
from transom_cli.plan.cost import ParameterCounts


def limit(spec: ModelSpec, work: Workload, bits: int, peaks: Peaks) -> float:
    """Only products are counted, a shared prefix once, and the last layer only where a token is chosen.

    Drafts can spare reads of the weights but no arithmetic, so reads count only where nothing repeats.
    """
    weights, layers = ParameterCounts.of(spec, bits // 8), len(spec.windowed_layers)
    active = weights.dense + spec.counts.experts_per_token * spec.counts.expert
    attention_peak = max(peaks.float32, peaks.bfloat16, peaks.int16)
    weight_peak = max(attention_peak, peaks.int8 if bits == 8 else 0)

    def multiplying(start: int, end: int) -> float:
        return 2 * ((end - start) * active / weight_peak + _attention(spec, start, end) / attention_peak)

    # A stream's output is counted as if it came in one piece, at the end. Its last token is never run.
    first_choice, end = work.context - work.output - 1, work.context - 1
    prompts = multiplying(0, work.shared) + work.streams * multiplying(work.shared, first_choice)
    outputs = work.streams * (multiplying(first_choice, end) + 2 * work.output * weights.head / weight_peak)
    if work.sampling != GREEDY:
        outputs = max(outputs, work.output * (active + weights.head) * bits / 8 / peaks.read)
    return work.amount / (prompts * (layers - 1) / layers + outputs)


def _attention(spec: ModelSpec, start: int, end: int) -> int:
    """The multiply-adds of the queries at these positions, in all layers."""
    total = 0
    for shape in (spec.full, spec.windowed):
        keys = sum(min(position + 1, shape.window or end) for position in range(start, end))
        total += keys * shape.layers * shape.query_heads * (shape.key_dim + shape.value_dim)
    return total
