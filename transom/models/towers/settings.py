"""Points on which implementations of MiMo's towers disagree. Each field is a flag."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class TowerSettings:
    vision_sinks: Literal["first-key", "softmax"] = "first-key"
    """MiMo's vision sinks bias the first key (as in Xiaomi's code and vLLM) or join the softmax (SGLang)."""
    merger_norm: Literal["layer", "rms"] = "layer"
    """MiMo's patch merger uses LayerNorm, as in Xiaomi's code and SGLang, or RMSNorm, as in vLLM."""
    audio_mask: Literal["causal", "none"] = "causal"
    """MiMo's audio tokenizer attends causally, as its config says, or with no mask, as in SGLang."""
