"""The settings of transformers' image processors, and the values that they give to bytes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from transom.checkpoint.spec import read_optional_json
from transom.errors import SetupError
from transom.models.towers.resize import FILTERS

_DEFAULTS = {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}


def read_processor(folder: Path, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `defaults` and those of rescaling. A model's `save_pretrained` writes neither file."""
    nested = read_optional_json(folder / "processor_config.json").get("image_processor")
    given = read_optional_json(folder / "preprocessor_config.json") if nested is None else nested
    settings = {
        key: default if given.get(key) is None else given[key]
        for key, default in {**_DEFAULTS, **defaults}.items()
    }
    if settings["resample"] not in FILTERS:
        raise SetupError(
            f"the image processor's resample = {settings['resample']!r} is not supported, "
            "only 1 (Lanczos), 2 (bilinear) and 3 (bicubic)"
        )
    return settings


class PixelValues:
    """A table of every byte's value in each channel, rounded at the same steps as in transformers."""

    def __init__(self, processor: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> None:
        processor = {**_DEFAULTS, **processor}
        factor = processor["rescale_factor"] if processor["do_rescale"] else 1
        values = np.tile((np.arange(256) * factor).astype(np.float32), (3, 1))
        if processor["do_normalize"]:
            values -= np.array(processor["image_mean"], np.float32).reshape(-1, 1)
            values /= np.array(processor["image_std"], np.float32).reshape(-1, 1)
        self._values = torch.from_numpy(values).to(device, dtype)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Of uint8 [pictures, 3, height, width]."""
        return torch.stack(
            [values[pixels[:, channel].int()] for channel, values in enumerate(self._values)], 1
        )
