"""Builds a model's towers. Each family has a module here with `load` and `networks`."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from transom.checkpoint.spec import ModelSpec
from transom.errors import SetupError
from transom.models.checkpoint import Expected
from transom.models.towers.memory import fitting
from transom.models.towers.plan import Towers
from transom.models.towers.reader import Loader, survey
from transom.models.towers.settings import TowerSettings


def load_towers(
    folder: Path, spec: ModelSpec, settings: TowerSettings, dtype: torch.dtype, device: torch.device
) -> Towers:
    """Only the files that `fetch_towers` gets are opened."""
    if not spec.media_kinds:
        raise SetupError("the model takes only text, so there is nothing for an encoder to do")
    with _family(spec) as family, fitting("the towers' weights", device):
        towers: Towers = family.load(folder, spec, settings, Loader(dtype, device))
    return towers


def expected_tensors(spec: ModelSpec) -> dict[str, Expected]:
    """The towers' share of the main checkpoint. MiMo's audio tokenizer has a file of its own."""
    if not spec.media_kinds:
        return {}
    with _family(spec) as family:
        return survey(partial(family.networks, spec, TowerSettings()))


@contextmanager
def _family(spec: ModelSpec) -> Iterator[ModuleType]:
    try:
        yield importlib.import_module(f"transom.models.towers.{spec.family}")
    except KeyError as error:
        raise SetupError(f"the configs of the model's towers lack {error}") from error
