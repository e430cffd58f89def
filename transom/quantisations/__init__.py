"""The kinds of quantised weights. Each file says how a config names one, and how its tensors are stored."""

from transom.errors import SetupError
from transom.quantisations.base import Quantisation
from transom.quantisations.block_fp8 import BlockFp8
from transom.quantisations.mxfp4 import Mxfp4
from transom.quantisations.packed_int4 import PackedInt4

# Where a config declares two, the earlier has the first claim on a matrix.
_KINDS = (Mxfp4, BlockFp8, PackedInt4)


def declared_quantisations(settings: object) -> tuple[Quantisation, ...]:
    kinds = [kind(settings) for kind in _KINDS] if isinstance(settings, dict) else []
    return tuple(kind for kind in kinds if kind.is_declared())


def check_quantisation(settings: object) -> None:
    if not settings:
        return
    if not isinstance(settings, dict):
        raise SetupError("config.json: quantization_config must be an object")
    kinds = declared_quantisations(settings)
    try:
        unsupported = [setting for kind in kinds for setting in kind.unsupported().items()]
    except AttributeError as error:
        raise SetupError(f"config.json: quantization_config is malformed: {error}") from error
    if unsupported or not kinds:
        named = "quant_method" if "quant_method" in settings else next(iter(settings))
        key, value = unsupported[0] if kinds else (named, settings[named])
        raise SetupError(
            f"the checkpoint is quantised with {key} = {value!r}, which is not supported; weights must be "
            f"unquantised, or one of: {'; '.join(kind.description for kind in _KINDS)}"
        )
