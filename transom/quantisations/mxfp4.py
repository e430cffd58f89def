"""Experts in 4-bit floats, with a power of two for each 32. gpt-oss stacks them, and MiMo-V2.6 does not."""

from transom.quantisations.base import Quantisation, Storage, differing

_GROUP = 32


class Mxfp4(Quantisation):
    description = "MXFP4 experts"
    coding = "fp4"
    bytes_per_weight = 1 / 2 + 1 / _GROUP

    def is_declared(self) -> bool:
        method = self.settings.get("quant_method")
        return method == "mxfp4" or (method == "fp8" and self.settings.get("store_dtype") == "mxfp4")

    def unsupported(self) -> dict[str, object]:
        return differing(self.settings, {"mxfp4_block_size": _GROUP})

    def matrix(self, module: str) -> Storage:
        return Storage("fp4", f"{module}.weight", "uint8", 2, f"{module}.weight_scale", "uint8", (1, _GROUP))

    def stack(self, name: str) -> Storage:
        return Storage("fp4", f"{name}_blocks", "uint8", 2, f"{name}_scales", "uint8", (1, _GROUP))

    def usually_covers(self, module: str) -> bool:
        return ".experts." in module
