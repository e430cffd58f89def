"""SmolVLM's text model, which is a Llama."""

from transom.checkpoint.files import tower_pattern
from transom.checkpoint.spec import ModelSpec
from transom.models.families import llama
from transom.models.layers import Decoder
from transom.models.weights import Weights


def build(spec: ModelSpec, weights: Weights) -> Decoder:
    weights.checkpoint.ignore(tower_pattern(spec))
    return llama.build(spec, weights, stem="model.text_model")
