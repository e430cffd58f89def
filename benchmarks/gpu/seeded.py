"""One rank of MiMo-V2.5 with seeded weights that exist only on its device, and no other rank to wait for."""

import json
import math
import tempfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from transom.engine.build import Engine, build_engine
from transom.kernels.device import choose_device
from transom.kernels.operands import FP8
from transom.models.checkpoint import Checkpoint
from transom.models.parallel import Group, Mesh
from transom.settings.engine import MOST_DRAFTS, EngineConfig
from transom.wire.status import Role
from transom_cli.checkpoint.config import Config, model_config
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_decode import DECODE
from transom_prefill import PREFILL

LAYERS = 48
_PUBLISHED_SIZES: Config = {
    "hidden_size": 4096,
    "intermediate_size": 16_384,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "num_attention_heads": 64,
    "swa_num_attention_heads": 64,
    "num_key_value_heads": 4,
    "swa_num_key_value_heads": 8,
    "vocab_size": 152_576,
}
_FP8_DEVIATION = 32  # overflow is 14 deviations away
# Attention is sharp, so that the context matters. A state stays its token's own, so that routing spreads.
_ROLES = {role.name: role for role in (PREFILL, DECODE)}
_GAINS = {"qkv_proj": 1.7, "down_proj": 0.25}


def seeded_rank(
    role: Role,
    config: EngineConfig,
    layers: int = LAYERS,
    toy: bool = False,
    rank: int = 0,
    model: Config | None = None,
) -> Engine:
    """The model's first `layers`, and its MTP layers. A `toy` is narrow, and takes a --tp of at most 4.

    Only rank 0 computes anything like a model, since it adds the residual, and only for its `own_tokens`.
    `model` is the config of another model to serve.
    """
    checkpoint = SeededCheckpoint(choose_device(config.device, rank % config.local_ranks))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(model or seeded_config(layers, toy)))
        mesh = stubbed_mesh(config, rank)
        return build_engine(folder, _ROLES[role], config, mesh, checkpoint=checkpoint)


def own_tokens(engine: Engine) -> range:
    """Those that rank 0 has embeddings for."""
    return range(len(engine.runner.model.embedding.table))


def seeded_config(layers: int = LAYERS, toy: bool = False) -> Config:
    config = model_config(CheckpointSettings(size="100m")) | ({} if toy else _PUBLISHED_SIZES)
    lists = {key: config[key][:layers] for key in ("hybrid_layer_pattern", "moe_layer_freq")}
    return config | lists | {"num_hidden_layers": layers}


def stubbed_mesh(config: EngineConfig, rank: int) -> Mesh:
    """Its collectives return at once: a sum keeps this rank's share, and a gather repeats it."""

    def group(members: range) -> Group:
        if len(members) == 1:
            return Group()
        return Group(members.index(rank), len(members), dist.new_group(list(members)))

    if config.ranks > 1:
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=config.ranks)
    place = rank % config.tp
    return Mesh(
        group(range(rank - place, rank - place + config.tp)), group(range(place, config.ranks, config.tp))
    )


class SeededCheckpoint(Checkpoint):
    """Has whatever the published layout has. Each slice is drawn alone, from its name and place."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(None)
        self._device = device

    @property
    def names(self) -> Iterable[str]:
        return [f"model.mtp.layers.{layer}.eh_proj.weight" for layer in range(MOST_DRAFTS)]

    def verify(self) -> None:
        """It is made from what is expected of it."""

    def read(self, name: str, *spans: range) -> Tensor:
        whole, dtype = self.expected[name]
        shape = (*map(len, spans), *whole[len(spans) :])
        mean, deviation = self._moments(name)
        tensor = torch.empty(shape, device=self._device)
        if not tensor.is_meta:  # a fake GPU has no values, and seeding a real one's generator is slow
            torch.manual_seed(zlib.crc32(f"{name}{spans}".encode()))
        return tensor.normal_(mean, deviation).to(dtype)

    def _moments(self, name: str) -> tuple[float, float]:
        """Products keep the size of their inputs."""
        if name.endswith("_scale_inv"):
            scale = self._deviation(name.removesuffix("_scale_inv")) / _FP8_DEVIATION
            return scale, scale / 10
        if self.expected[name].dtype == FP8:
            return 0, _FP8_DEVIATION
        if name.endswith("norm.weight"):
            return 1, 0.1
        if name.endswith("e_score_correction_bias"):
            return 0, 0.002
        if name.endswith(("embed_tokens.weight", "attention_sink_bias")):
            return 0, 1
        return 0, self._deviation(name)

    def _deviation(self, matrix: str) -> float:
        return _GAINS.get(matrix.split(".")[-2], 1) / math.sqrt(math.prod(self.expected[matrix].shape[1:]))
