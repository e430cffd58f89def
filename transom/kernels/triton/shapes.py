"""The real models' shapes, at which the kernels are audited and checked on a GPU."""

from typing import Literal, NamedTuple

from transom.checkpoint.spec import AttentionShape


class LayerKind(NamedTuple):
    shape: AttentionShape
    rotary_dim: int
    sinks: bool = False
    normed: Literal["keys", "values"] | None = None  # the last of queries, keys and values that is


# A pool's number of layers changes only its strides, which are not compiled in.
LAYERS = {
    "mimo-full": LayerKind(AttentionShape(2, 64, 4, 192, 128), 64),
    "mimo-window": LayerKind(AttentionShape(2, 64, 8, 192, 128, 129), 64, sinks=True),
    "pro-full": LayerKind(AttentionShape(2, 128, 8, 192, 128), 64),
    "pro-window": LayerKind(AttentionShape(2, 128, 8, 192, 128, 129), 64, sinks=True),
    "smollm2": LayerKind(AttentionShape(2, 9, 3, 64, 64), 64),
    "llama-64-by-4": LayerKind(AttentionShape(2, 32, 8, 64, 64), 64),
    "llama-128-by-1": LayerKind(AttentionShape(2, 32, 32, 128, 128), 128),
    "llama-128-by-4": LayerKind(AttentionShape(2, 32, 8, 128, 128), 128),
    "llama-128-by-8": LayerKind(AttentionShape(2, 64, 8, 128, 128), 128),
    "gemma-full": LayerKind(AttentionShape(2, 8, 4, 256, 256), 256),
    "gemma-window": LayerKind(AttentionShape(2, 4, 1, 256, 256, 512), 256),
    "gemma-1024": LayerKind(AttentionShape(2, 8, 4, 256, 256, 1024), 256),
    "neo-full": LayerKind(AttentionShape(2, 12, 12, 64, 64), 0),
    "neo-window": LayerKind(AttentionShape(2, 12, 12, 64, 64, 256), 0),
}
# One rank's share, as deployed. Pro's full layers at tp 8 are V2.5's at tp 4.
RANK_LAYERS = {
    "mimo-tp4-full": LayerKind(AttentionShape(2, 16, 1, 192, 128), 64),
    "mimo-tp4-window": LayerKind(AttentionShape(2, 16, 2, 192, 128, 129), 64, sinks=True),
    "mimo-tp8-full": LayerKind(AttentionShape(2, 8, 1, 192, 128), 64),
    "mimo-tp8-window": LayerKind(AttentionShape(2, 8, 1, 192, 128, 129), 64, sinks=True),
    "pro-tp8-window": LayerKind(AttentionShape(2, 16, 1, 192, 128, 129), 64, sinks=True),
}
FAMILY_LAYERS = {
    "qwen3-8b": LayerKind(AttentionShape(2, 32, 8, 128, 128), 128, normed="keys"),
    "gpt-oss-full": LayerKind(AttentionShape(2, 64, 8, 64, 64), 64, sinks=True),
    "gpt-oss-window": LayerKind(AttentionShape(2, 64, 8, 64, 64, 128), 64, sinks=True),
    "gemma4-31b-full": LayerKind(AttentionShape(2, 32, 4, 512, 512), 512, normed="values"),
    "gemma4-31b-1024": LayerKind(AttentionShape(2, 32, 16, 256, 256, 1024), 256, normed="values"),
    "gemma4-26b-full": LayerKind(AttentionShape(2, 16, 2, 512, 512), 512, normed="values"),
    "gemma4-12b-full": LayerKind(AttentionShape(2, 16, 1, 512, 512), 512, normed="values"),
    "gemma4-e4b-full": LayerKind(AttentionShape(2, 8, 2, 512, 512), 512, normed="values"),
    "gemma4-e2b-full": LayerKind(AttentionShape(2, 8, 1, 512, 512), 512, normed="values"),
    "gemma4-e2b-window": LayerKind(AttentionShape(2, 8, 1, 256, 256, 512), 256, normed="values"),
    "muse-full": LayerKind(AttentionShape(2, 32, 2, 128, 128), 0, normed="keys"),
    "muse-2048": LayerKind(AttentionShape(2, 32, 2, 128, 128, 2048), 128, normed="keys"),
}


class ProductShapes(NamedTuple):
    """One rank's share of a model. Experts are spread over the ranks whole."""

    hidden: int
    qkv_rows: int
    dense_width: int
    experts: int
    expert_width: int


PRODUCTS = {
    "mimo-tp1": ProductShapes(4096, 14848, 16384, 256, 2048),
    "mimo-tp4": ProductShapes(4096, 3712, 4096, 256, 2048),
    "mimo-tp8": ProductShapes(4096, 1856, 2048, 256, 2048),
    "pro-tp1": ProductShapes(6144, 27136, 16384, 384, 2048),
    "pro-tp8": ProductShapes(6144, 3392, 2048, 384, 2048),
}


class Mixture(NamedTuple):
    """A whole layer of experts, and its router."""

    hidden: int
    width: int
    experts: int
    choices: int
    gate: Literal["silu", "gelu", "capped"] = "silu"  # gpt-oss's comes with biases, and Gemma's with scales
    scoring: Literal["sigmoid", "softmax"] = "softmax"


MIXTURES = {
    "qwen3-30b": Mixture(2048, 768, 128, 8),
    "gpt-oss-20b": Mixture(2880, 2880, 32, 4, "capped"),
    "gpt-oss-120b": Mixture(2880, 2880, 128, 4, "capped"),
    "gemma4-26b": Mixture(2816, 704, 128, 8, "gelu"),
    "mimo-v2.6": Mixture(4096, 2048, 256, 8, scoring="sigmoid"),
}
# Outputs and inputs: QKV and the output of window layers, those of full layers, and the MLP's two.
LINEARS = {
    "gemma4-12b": [(8192, 3840), (3840, 4096), (8704, 3840), (3840, 8192), (30720, 3840), (3840, 15360)],
    "gemma4-31b": [(16384, 5376), (5376, 8192), (18432, 5376), (5376, 16384), (43008, 5376), (5376, 21504)],
}
LINEARS["gemma4-31b-down"] = LINEARS["gemma4-31b"][-1:]
# Gemma's hidden size and MLP width. Its products are cuBLAS's, which leaves the norms and the gate.
POINTWISE = {"gemma-1b": (1152, 6912), "gemma-4b": (2560, 10240), "gemma-27b": (5376, 21504)}
