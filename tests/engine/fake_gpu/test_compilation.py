"""Nothing compiles after warm-up, in either role."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.long
EAGER = {"graphs": "off"}


def late_variants(*engines):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engine.fake_gpu.variants", json.dumps(engines)]
    printed = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True, timeout=600).stdout
    reports = [json.loads(line) for line in printed.splitlines()]
    print(reports)
    assert len(reports) == len(engines) and all(report["warmed"] > 20 for report in reports)
    return [report["late"] for report in reports]


def test_warm_up_reaches_every_variant():
    small = {"chunk_size": 300, "max_running": 20, "mtp": 1, "kv_dtype": "fp8"}
    domains = {"dp": 2, "nodes": 2, "rendezvous": "unused:1", "max_running": 8, "chunk_size": 64}
    settings = [("prefill", {}), ("decode", {}), ("prefill", EAGER), ("decode", EAGER)]
    settings += [("decode", EAGER | small), ("decode", domains)]
    assert late_variants(*settings) == [[]] * len(settings)


def test_it_catches_a_warm_up_with_no_row_of_a_few_tokens():
    [late] = late_variants(("prefill", EAGER | {"warms_no_short_row": True}))
    assert "decode_kernel" in late
