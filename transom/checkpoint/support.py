"""Whether a model can be served, judged from its config without importing PyTorch."""

import importlib.util
import pkgutil

from transom.checkpoint.spec import ModelSpec
from transom.errors import SetupError

_FP8_SETTINGS = {
    "quant_method": "fp8",
    "store_dtype": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def check_supported(spec: ModelSpec) -> None:
    package = importlib.util.find_spec("transom.models.families")
    assert package is not None
    families = [module.name for module in pkgutil.iter_modules(package.submodule_search_locations)]
    if spec.family not in families:
        raise SetupError(f"model_type {spec.family!r} is not supported; these are: {', '.join(families)}")
    spec.require("store_dtype", "fp8")
    if settings := spec.config.get("quantization_config"):
        if not isinstance(settings, dict):
            raise SetupError("config.json: quantization_config must be an object")
        for key, supported in _FP8_SETTINGS.items():
            required = key in ("quant_method", "weight_block_size")
            if (value := settings.get(key)) != supported and (required or value is not None):
                raise SetupError(
                    f"the checkpoint is quantised with {key} = {value!r}, which is not supported; "
                    "weights must be unquantised, or FP8 (e4m3) in blocks of 128 x 128"
                )
