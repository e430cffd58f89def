"""Nothing compiles after warm-up, in either role."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.long
EAGER = {"graphs": "off"}
SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 16384, "num_hidden_layers": 2}
GPT_OSS = SIZES | {"model_type": "gpt_oss", "num_local_experts": 8, "num_experts_per_tok": 4}
GPT_OSS["quantization_config"] = {"quant_method": "mxfp4"}
# Shared KV, inputs for each layer, and int4.
GEMMA4 = SIZES | {"model_type": "gemma4_text", "num_hidden_layers": 4, "num_kv_shared_layers": 2}
GEMMA4["layer_types"] = ["sliding_attention", "full_attention"] * 2
GEMMA4["quantization_config"] = {
    "quant_method": "compressed-tensors",
    "config_groups": {"all": {"weights": {"group_size": 32}}},
    "ignore": ["lm_head"],
}


def late_variants(*engines):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engine.fake_gpu.variants", json.dumps(engines)]
    printed = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True, timeout=600).stdout
    reports = [json.loads(line) for line in printed.splitlines()]
    print(reports)
    assert len(reports) == len(engines) and all(report["warmed"] > 15 for report in reports)
    return [report["late"] for report in reports]


def test_warm_up_reaches_every_variant():
    small = {"chunk_size": 300, "max_running": 20, "mtp": 1, "kv_dtype": "fp8"}
    domains = {"dp": 2, "nodes": 2, "rendezvous": "unused:1", "max_running": 8, "chunk_size": 64}
    settings = [("prefill", {}), ("decode", {}), ("prefill", EAGER), ("decode", EAGER)]
    settings += [("decode", EAGER | small), ("decode", domains)]
    alone = {"tp": 1, "mtp": 0, "max_running": 20}
    settings += [("decode", alone | {"model": GEMMA4}), ("prefill", alone | EAGER | {"model": GPT_OSS})]
    assert late_variants(*settings) == [[]] * len(settings)


def test_it_catches_a_warm_up_with_no_row_of_a_few_tokens():
    [late] = late_variants(("prefill", EAGER | {"warms_no_short_row": True}))
    assert "decode_kernel" in late
