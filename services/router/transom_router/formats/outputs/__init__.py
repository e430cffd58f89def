"""The output formats, one to a file."""

from transom_router.formats.format import Format, Sample
from transom_router.formats.outputs import common, gemma4, harmony, mimo, muse, qwen3, qwen3_coder

# The first that fits is used.
FORMATS: tuple[type[Format], ...] = (
    harmony.Harmony,
    muse.Muse,
    gemma4.Gemma4,
    qwen3_coder.Qwen3Coder,
    mimo.Mimo,
    qwen3.Qwen3,
    common.Common,
)


def format_of(sample: Sample) -> type[Format]:
    return next(each for each in FORMATS if each.fits(sample))
