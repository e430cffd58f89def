"""Times MiMo-V2.5's towers at their real shapes. A first call far slower than a second one has compiled."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.gpu.machine import Machine
from benchmarks.gpu.seeded import SeededCheckpoint, seeded_config
from transom.families import parse_spec
from transom.hub import AUDIO_TOKENIZER_FILES
from transom.kernels.device import choose_dtype
from transom.models.towers.memory import reserve_peak
from transom.models.towers.mimo_v2 import MimoTowers
from transom.models.towers.plan import Batch, Towers
from transom.models.towers.reader import Built, Loader, Reader
from transom.models.towers.settings import TowerSettings
from transom.wire.media import MediaOptions
from transom_cli.checkpoint.tower_config import AUDIO_TOKENIZER, PREPROCESSOR
from transom_encoder.files.limits import MOST_RATE
from transom_encoder.settings import MediaSettings

_PUBLISHED_SIZES: dict[str, dict[str, object]] = {
    "vision_config": {
        "depth": 28,
        "fullatt_block_indexes": [0, 9, 18, 27],
        "vit_window_attn_types": [-1, 0, 0, 0, 0, 1, 1, 1, 1] * 3 + [-1],
        "hidden_size": 1280,
        "intermediate_size": 4608,
        "num_heads": 32,
        "num_key_value_heads": 8,
        "out_hidden_size": 4096,
    },
    "audio_config": {
        "audio_channels": 20,
        "input_local_attn_heads": 16,
        "input_local_dim": 1024,
        "input_local_head_dim": 64,
        "input_local_intermediate_size": 4096,
        "input_local_layers": 6,
        "out_hidden_size": 4096,
        "speech_vocab_size": "1280",
        "speech_zeroemb_idx": "1024",
    },
    "processor_config": {"audio_channels": 20, "image_max_pixels": 8_388_608, "video_max_pixels": 8_388_608},
    "tokenizer": {
        "d_model": 1024,
        "encoder_layers": 24,
        "encoder_skip_layer_id": 3,
        "encoder_attention_heads": 16,
        "encoder_ffn_dim": 4096,
        "num_quantizers": 20,
        "codebook_size": [1024, 1024, 256] + [128] * 17,
    },
}
_PICTURES, _SOUND_SECONDS, _RATE = [(480, 640), (720, 1280), (1080, 1920), (2160, 3840)], (3, 17, 60), 44_100


@dataclass
class Sound:
    rate: int
    samples: int


class SeededLoader(Loader):
    def load(self, paths: Iterable[Path], build: Callable[[Reader], Built], *, ignore: str) -> Built:
        return build(Reader(SeededCheckpoint(self.device), self.dtype, self.device))


def seeded_towers(machine: Machine) -> Towers:
    config = seeded_config(toy=machine.toy) | {"tokenizer": AUDIO_TOKENIZER}
    config |= {} if machine.toy else {key: config[key] | sizes for key, sizes in _PUBLISHED_SIZES.items()}
    loader = SeededLoader(choose_dtype("auto", machine.device), machine.device)
    with tempfile.TemporaryDirectory() as name:
        (tokenizer := Path(name, AUDIO_TOKENIZER_FILES[0])).parent.mkdir()
        tokenizer.write_text(json.dumps(config["tokenizer"]))
        Path(name, "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
        return MimoTowers(Path(name), parse_spec(config), TowerSettings(), loader)


def time_batch(machine: Machine, towers: Towers, name: str, batch: Batch) -> None:
    rows = list[torch.Tensor]()
    first, second = (machine.seconds(lambda: rows.extend(towers.embed(batch))) for _ in range(2))
    machine.record(
        "towers",
        case=name,
        rows=sum(unit.rows for unit, _ in batch),
        first_ms=round(1000 * first, 1),
        ms=round(1000 * second, 1),
        **machine.memory(),
    )
    if not all(part.isfinite().all() for part in rows):
        sys.exit(f"the embeddings of {name} are not finite")


def main() -> None:
    machine, _ = Machine.from_command_line()
    towers, rng, cases = seeded_towers(machine), np.random.default_rng(0), 1 if machine.toy else None
    reserve_peak(towers, machine.device, MediaSettings().max_pixels, MOST_RATE)
    machine.record("towers", case="the worst batch, as at start-up", **machine.memory())
    for height, width in _PICTURES[:cases]:
        [unit] = towers.plan_image(height, width, MediaOptions()).units
        picture = rng.integers(0, 256, (1, height, width, 3), np.uint8)
        time_batch(machine, towers, f"a picture of {width}x{height}", [(unit, picture)])
    for seconds in _SOUND_SECONDS[:cases]:
        units = towers.plan_audio(Sound(_RATE, seconds * _RATE)).units
        batch = [(unit, rng.random(len(unit.samples or ()), np.float32) - 0.5) for unit in units]
        time_batch(machine, towers, f"a sound of {seconds} s", batch)


if __name__ == "__main__":
    main()
