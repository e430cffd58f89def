"""The start-up check refuses a back end that gets any one thing wrong which a model may use."""

from dataclasses import replace

import pytest
import torch

from transom.checkpoint.spec import AttentionShape
from transom.engine.readiness import check_kernels
from transom.errors import SetupError
from transom.families import parse_spec
from transom.kernels.operands import ExpertForm, HeadNorms, NibbleWeight, Routing
from transom.kernels.paged import PagedBatch
from transom.kernels.reference import Kernels
from transom.settings.engine import EngineConfig

SPEC = parse_spec(
    {"model_type": "gpt_oss", "vocab_size": 1, "max_position_embeddings": 2048, "hidden_size": 64}
    | {"num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64, "num_local_experts": 2}
    | {"num_experts_per_tok": 1, "quantization_config": {"quant_method": "mxfp4"}}
)
SPEC = replace(SPEC, windowed=AttentionShape(1, 2, 1, 16, 16, 9, sees_whole_images=True))


def check(kernels, spec=SPEC):
    check_kernels(kernels, spec, EngineConfig(), torch.bfloat16, torch.device("cpu"))


def misreading(method, kind, change):
    """The reference, but for one field of one of a method's operands."""
    kernels, right = Kernels(), getattr(Kernels(), method)

    def wrong(*operands):
        return right(
            *(replace(each, **change(each)) if isinstance(each, kind) else each for each in operands)
        )

    setattr(kernels, method, wrong)
    return kernels


def swapped_codes(weight):
    return {"codes": weight.codes << 4 | weight.codes >> 4}


FAULTS = {
    "linear's codes": ("linear", NibbleWeight, swapped_codes),
    "experts' codes": ("experts", NibbleWeight, swapped_codes),
    "gelu": ("experts", ExpertForm, lambda form: {"gate": form.gate.replace("gelu", "silu")}),
    "limit": ("experts", ExpertForm, lambda _: {"limit": 100.0}),
    "slope": ("experts", ExpertForm, lambda _: {"slope": 1.0}),
    "first bias": ("experts", ExpertForm, lambda _: {"gate_and_up_bias": None}),
    "second bias": ("experts", ExpertForm, lambda _: {"down_bias": None}),
    "softmax": ("router", Routing, lambda _: {"scoring": "sigmoid"}),
    "logit bias": ("router", Routing, lambda _: {"logit_bias": None}),
    "expert scales": ("router", Routing, lambda _: {"expert_scales": None}),
    "key gains": ("rope_and_write", HeadNorms, lambda norms: {"keys": norms.queries}),
    "epsilon": ("rope_and_write", HeadNorms, lambda _: {"eps": 0.0}),
    "values never normed": ("rope_and_write", HeadNorms, lambda _: {"of_values": False}),
    "values always normed": ("rope_and_write", HeadNorms, lambda _: {"of_values": True}),
    "images": ("attention", PagedBatch, lambda _: {"lookahead": None}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_caught(fault):
    with pytest.raises(SetupError, match="wrong results"):
        check(misreading(*FAULTS[fault]))


def test_a_fault_with_shared_prefixes_is_caught():
    class Forgetful(Kernels):
        """It reads the tails of those that start alike, and forgets their prefix."""

        def find_prefixes(self, batch, *_, **__):
            starts = batch.page_table[batch.table_rows, 0]
            shares = (starts[:, None] == starts).sum(dim=1) > 2
            return replace(batch, prefixes=shares * 64)

        def attention(self, queries, kv, batch, *rest):
            if batch.prefixes is not None:
                batch = replace(batch, first_positions=batch.prefixes)
            return super().attention(queries, kv, batch, *rest)

    with pytest.raises(SetupError, match="wrong results"):
        check(Forgetful())


def test_a_fault_in_what_the_model_lacks_does_not_stop_it():
    check(
        misreading(*FAULTS["images"]), replace(SPEC, windowed=replace(SPEC.windowed, sees_whole_images=False))
    )
    check(misreading(*FAULTS["linear's codes"]), replace(SPEC, quantisations=()))
    check(misreading(*FAULTS["gelu"]), replace(SPEC, counts=SPEC.counts._replace(experts=1)))
