"""The symmetric int4 of the compressed-tensors library, as in Google's QAT checkpoints of Gemma 4."""

import re
from functools import cached_property

from transom.quantisations.base import Quantisation, Settings, Storage, differing

_LEAST_GROUP = 32
_PACKED = {"format": "pack-quantized"}
_WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
_WEIGHTS_ALONE = dict.fromkeys(("input_activations", "output_activations"))


class PackedInt4(Quantisation):
    description = "compressed-tensors' symmetric int4 (W4A16), in groups of a multiple of 32"
    coding = "int4"
    bytes_per_weight = 1 / 2 + 2 / _LEAST_GROUP

    def is_declared(self) -> bool:
        return self.settings.get("quant_method") == "compressed-tensors"

    def unsupported(self) -> dict[str, object]:
        found = differing(self.settings, _PACKED)
        found |= differing(self.settings.get("sparsity_config") or {}, {"format": "dense"})
        if transforms := self.settings.get("transform_config"):
            found["transform_config"] = list(transforms)
        if not self._schemes:
            found["config_groups"] = None
        for scheme in self._schemes:
            weights = scheme.get("weights") or {}
            found |= differing(scheme, _PACKED | _WEIGHTS_ALONE) | differing(weights, _WEIGHTS)
            group = weights.get("group_size")
            if not isinstance(group, int) or group < 1 or group % _LEAST_GROUP or group != self._group:
                found["group_size"] = group
            if weights.get("actorder") in ("group", "dynamic", True):  # groups are then scattered
                found["actorder"] = weights["actorder"]
        return found

    def matrix(self, module: str) -> Storage:
        packed, scale, shape = (f"{module}.weight_{part}" for part in ("packed", "scale", "shape"))
        return Storage("int4", packed, "int32", 8, scale, "bfloat16", (1, self._group), unused=(shape,))

    def usually_covers(self, module: str) -> bool:
        return not any(
            re.match(entry.removeprefix("re:"), module) if entry.startswith("re:") else entry == module
            for entry in self.settings.get("ignore") or ()
        )

    @cached_property
    def _schemes(self) -> list[Settings]:
        return list((self.settings.get("config_groups") or {}).values())

    @cached_property
    def _group(self) -> int:
        group: int = (self._schemes[0].get("weights") or {}).get("group_size", 0)
        return group
