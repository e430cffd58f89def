"""How long a step takes on a GPU: a roofline from the model's shape and the card's data sheet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transom.checkpoint.spec import AttentionShape, ModelSpec
from transom.wire.work import Row
from transom_cli.plan.settings import GpuName


class Gpu(NamedTuple):
    memory: float  # bytes
    bandwidth: float  # bytes/s
    flops: float  # dense bfloat16
    has_fp8: bool  # at twice that rate
    network: float  # bytes/s of the adapter that usually goes with it
    bus: float  # bytes/s to host memory


GPUS: dict[GpuName, Gpu] = {
    "a100": Gpu(80 * 2**30, 2.0e12, 312e12, False, 25e9, 32e9),
    "h100": Gpu(80 * 2**30, 3.35e12, 989e12, True, 50e9, 64e9),
    "h200": Gpu(140 * 2**30, 4.8e12, 989e12, True, 50e9, 64e9),
    "b200": Gpu(179 * 2**30, 8.0e12, 2250e12, True, 50e9, 64e9),
    "cpu": Gpu(8 * 2**30, 10e9, 160e9, False, 5e9, 10e9),
}

# Assumed shares of the data sheet's rates. The first also pays for routing and for exchange between GPUs.
_LINEAR_EFFICIENCY, _ATTENTION_EFFICIENCY, _BANDWIDTH_EFFICIENCY = 0.35, 0.6, 0.7
_STEP_SECONDS, _READ_SECONDS = 2e-3, 2e-4
_STORE_BYTES_PER_SECOND = 10e9  # for each worker, checksums included
ASSUMPTIONS = (
    f"{_STEP_SECONDS * 1000:g} ms a step, plus the longer of arithmetic and memory time for linear layers "
    f"and again for attention; {_LINEAR_EFFICIENCY:.0%} of peak FLOPS in linear layers, "
    f"{_ATTENTION_EFFICIENCY:.0%} in attention, {_BANDWIDTH_EFFICIENCY:.0%} of every bandwidth; "
    f"{_STORE_BYTES_PER_SECOND / 1e9:g} GB/s between a worker and the store"
)


@dataclass(frozen=True)
class ParameterCounts:
    """Parameters in the language model."""

    dense: int  # every token uses them
    expert: int  # one expert of each layer
    experts: int
    experts_per_token: int
    embedding: int
    value_bytes: int

    @classmethod
    def of(cls, spec: ModelSpec, value_bytes: int) -> "ParameterCounts":
        config, hidden, layers = spec.config, spec.hidden_size, len(spec.windowed_layers)
        experts = (
            config.get("n_routed_experts") or config.get("num_local_experts") or config.get("num_experts")
        )
        pattern = config.get("moe_layer_freq") or config.get("mlp_layer_types")
        sparse = sum(kind in (1, "sparse") for kind in pattern) if isinstance(pattern, list) else layers
        sparse = sparse if experts else 0
        inner = config.get("intermediate_size") or 4 * hidden
        matrices = 2 if spec.family == "gpt_neo" else 3
        attention = sum(
            shape.layers * (shape.query_heads + shape.kv_heads) * (shape.key_dim + shape.value_dim) * hidden
            for shape in (spec.full, spec.windowed)
        )
        return cls(
            dense=attention + (layers - sparse) * matrices * hidden * inner,
            expert=sparse * matrices * hidden * (config.get("moe_intermediate_size") or inner),
            experts=experts or 1,
            experts_per_token=config.get("num_experts_per_tok") or 1,
            embedding=spec.vocab_size * hidden,
            value_bytes=1
            if (config.get("quantization_config") or {}).get("quant_method") == "fp8"
            else value_bytes,
        )

    @property
    def size(self) -> int:
        return (self.dense + self.experts * self.expert + 2 * self.embedding) * self.value_bytes


class CostModel:
    """One worker, whose GPUs share all work evenly."""

    def __init__(self, spec: ModelSpec, value_bytes: int, gpu: Gpu, gpus: int) -> None:
        self.weights = weights = ParameterCounts.of(spec, value_bytes)
        bandwidth, flops = gpus * gpu.bandwidth * _BANDWIDTH_EFFICIENCY, gpus * gpu.flops
        linear_flops = flops * _LINEAR_EFFICIENCY * (2 if gpu.has_fp8 and weights.value_bytes == 1 else 1)
        self._token = 2 * (weights.dense + weights.experts_per_token * weights.expert) / linear_flops
        self._parameter = weights.value_bytes / bandwidth
        self._window = spec.windowed.window or 0
        self._network = gpus * gpu.network * _BANDWIDTH_EFFICIENCY
        self._bus = gpus * gpu.bus * _BANDWIDTH_EFFICIENCY

        def pair(shape: AttentionShape) -> float:
            operations = 2 * shape.layers * shape.query_heads * (shape.key_dim + shape.value_dim)
            return operations / (flops * _ATTENTION_EFFICIENCY)

        self._full_pair, self._window_pair = pair(spec.full), pair(spec.windowed)
        self._full_key = spec.full.values_per_token * value_bytes / bandwidth
        self._window_key = spec.windowed.values_per_token * value_bytes / bandwidth

    def step_seconds(self, rows: Sequence[Row]) -> float:
        tokens = pairs = keys = 0.0
        for row in rows:
            count = len(row.tokens)
            tokens += count
            pairs += count * (row.start + count / 2)
            keys += row.start + count
        weights = self.weights
        experts_used = weights.experts * (1 - (1 - weights.experts_per_token / weights.experts) ** tokens)
        parameters = weights.dense + weights.embedding + experts_used * weights.expert
        linear = max(tokens * self._token, parameters * self._parameter)
        attention = max(
            pairs * self._full_pair + tokens * self._window * self._window_pair,
            keys * self._full_key + (tokens + len(rows) * self._window) * self._window_key,
        )
        return _STEP_SECONDS + linear + attention

    def read_seconds(self, size: int) -> float:
        return _READ_SECONDS + size / self._network

    def host_seconds(self, size: int) -> float:
        return size / self._bus

    def store_seconds(self, size: int) -> float:
        return size / min(_STORE_BYTES_PER_SECOND, self._network)
