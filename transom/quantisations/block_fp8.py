"""FP8 with a scale for each square of 128, as MiMo and Qwen3 are published."""

from transom.quantisations.base import Quantisation, Storage, differing

BLOCK = 128
_SUPPORTED = {"fmt": "e4m3", "activation_scheme": "dynamic"}


class BlockFp8(Quantisation):
    description = "FP8 (e4m3) in blocks of 128 x 128"
    coding = "fp8"
    bytes_per_weight = 1

    def is_declared(self) -> bool:
        return self.settings.get("quant_method") == "fp8"

    def unsupported(self) -> dict[str, object]:
        found = differing(self.settings, _SUPPORTED)
        if (block := self.settings.get("weight_block_size")) != [BLOCK, BLOCK]:
            found["weight_block_size"] = block
        if (experts := self.settings.get("store_dtype")) not in (None, "fp8", "mxfp4"):
            found["store_dtype"] = experts
        return found

    def matrix(self, module: str) -> Storage:
        weight = f"{module}.weight"
        return Storage("fp8", weight, "float8_e4m3fn", 1, f"{weight}_scale_inv", "float32", (BLOCK, BLOCK))
