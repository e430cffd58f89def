"""The settings of `transom checkpoint`. Each field is a flag, and its docstring is the flag's help."""

from dataclasses import dataclass
from typing import Literal

from transom.settings.flags import require_at_least


@dataclass(frozen=True, kw_only=True)
class CheckpointSettings:
    layout: Literal["flash", "v2.5", "pro"] = "v2.5"
    """Imitate this release's config keys, tensors and files. v2.5 takes images, video and audio."""
    size: Literal["tiny", "100m"] = "tiny"
    """tiny has 3 layers. 100m has the release's own 48 or 70 layers, and about 100 million parameters."""
    weights: Literal["fp8", "bfloat16"] = "fp8"
    """fp8 is the published format. bfloat16 is the same model before quantisation."""
    seed: int = 0
    """The same seed and settings give the same bytes."""

    def __post_init__(self) -> None:
        require_at_least(self, 0, "seed")
