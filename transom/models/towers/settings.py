"""Points on which implementations of MiMo's towers disagree. Each field is a flag."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class TowerSettings:
    vision_sinks: Literal["first-key", "softmax"] = "first-key"
    """A bias on the first key's score, as in Xiaomi's code and vLLM, or an extra term, as in SGLang."""
    merger_norm: Literal["layer", "rms"] = "layer"
    """The patch merger's norm: LayerNorm, as in Xiaomi's code and SGLang, or RMSNorm, as in vLLM."""
    audio_mask: Literal["causal", "none"] = "causal"
    """The audio tokenizer's attention: as its config says, or unmasked, as in SGLang."""
