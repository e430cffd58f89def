"""Writes a checkpoint's files: all of them or none."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path

from safetensors.torch import save

from transom.errors import SetupError
from transom.hub import AUDIO_TOKENIZER_FILES
from transom_cli.checkpoint.config import model_config
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.tensors import seeded_tensors
from transom_cli.checkpoint.tokenizer import tokenizer_files
from transom_cli.checkpoint.tower_config import AUDIO_TOKENIZER, PREPROCESSOR
from transom_cli.checkpoint.towers import audio_tokenizer_tensors, tower_tensors

_SHARDS = 2


def write_checkpoint(folder: Path, settings: CheckpointSettings) -> None:
    try:
        folder = folder.resolve()
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise SetupError(f"{folder} exists and is not an empty folder; name a new one")
        with ExitStack() as undo:
            for missing in reversed(
                list(takewhile(lambda path: not path.exists(), [folder, *folder.parents]))
            ):
                missing.mkdir()
                undo.callback(missing.rmdir)
            for name, content in _files(settings):
                if not (inner := (folder / name).parent).exists():
                    inner.mkdir()
                    undo.callback(inner.rmdir)
                undo.callback((folder / name).unlink, missing_ok=True)
                (folder / name).write_bytes(content)
            undo.pop_all()
    except OSError as error:
        raise SetupError(f"cannot write a checkpoint to {folder}: {error.strerror}") from error


def _files(settings: CheckpointSettings) -> Iterator[tuple[str, bytes]]:
    config = model_config(settings)
    tensors = seeded_tensors(config, settings.seed) | tower_tensors(config, settings.seed)
    if media := "processor_config" in config:
        config_file, weight_file = AUDIO_TOKENIZER_FILES
        yield config_file, json.dumps(AUDIO_TOKENIZER, indent=2).encode()
        yield weight_file, save(audio_tokenizer_tensors(settings.seed), {"format": "pt"})
        yield "preprocessor_config.json", json.dumps(PREPROCESSOR, indent=2).encode()
    places = {name: _file_of(name, settings.layout) for name in sorted(tensors)}
    for file in sorted(set(places.values())):
        yield file, save({name: tensors[name] for name in places if places[name] == file}, {"format": "pt"})
    total_size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total_size}, "weight_map": places}
    yield "model.safetensors.index.json", json.dumps(index, indent=2).encode()
    for file, text in tokenizer_files(media=media).items():
        yield file, text.encode()
    # Last, so that what a killed process leaves is not taken for a model.
    yield "config.json", json.dumps(config, indent=2, sort_keys=True).encode()


def _file_of(name: str, layout: str) -> str:
    if name.startswith("model.mtp."):
        return "model_mtp.safetensors"
    expert = re.search(r"\.experts\.(\d+)\.", name)
    shard = int(expert[1]) % _SHARDS if expert else 0
    if layout == "flash":
        return f"model-{shard + 1:05}-of-{_SHARDS:05}.safetensors"
    return f"model_pp0_ep{shard}_shard0.safetensors"
