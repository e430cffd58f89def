"""V2.5's towers, narrow and shallow, with the real patches, windows and audio front end."""

import math
from collections.abc import Mapping
from functools import partial

from torch import Tensor

from transom.families import parse_spec
from transom.models.checkpoint import Expected
from transom.models.towers.load import expected_tensors
from transom.models.towers.mimo_audio import AudioTokenizer
from transom.models.towers.reader import survey
from transom.models.towers.settings import TowerSettings
from transom_cli.checkpoint.config import Config
from transom_cli.checkpoint.tensors import noise
from transom_cli.checkpoint.tower_config import AUDIO_TOKENIZER


def tower_tensors(config: Config, seed: int) -> dict[str, Tensor]:
    return _seeded(expected_tensors(parse_spec(config)), seed)


def audio_tokenizer_tensors(seed: int) -> dict[str, Tensor]:
    return _seeded(survey(partial(AudioTokenizer, AUDIO_TOKENIZER, TowerSettings())), seed)


def _seeded(expected: Mapping[str, Expected], seed: int) -> dict[str, Tensor]:
    return {
        name: _scaled(name, noise(seed, name, *shape)).to(dtype) for name, (shape, dtype) in expected.items()
    }


def _scaled(name: str, values: Tensor) -> Tensor:
    if name.startswith("speech_embeddings") or name.endswith(".sinks"):
        return values
    if values.ndim > 1:
        return values / math.sqrt(values[0].numel())
    return 0.1 * values + name.endswith(".weight")  # a bias, or a norm's gain
