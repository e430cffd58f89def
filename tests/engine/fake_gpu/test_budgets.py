"""What a step of MiMo-V2.5 costs one rank of eight, counted on the fake GPU at all 48 layers' real shapes.

docs/performance.md states these budgets.
"""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest

from benchmarks.gpu.seeded import seeded_rank
from tests.engine.fake_gpu.fake_cuda import FakeCuda
from tests.engine.fake_gpu.steps import TOP_P, decoding, prompt
from transom.engine import build
from transom.kernels.reference import Kernels
from transom.kernels.triton.backend import TritonKernels
from transom.models import moe
from transom.settings.engine import EngineConfig
from transom.wire.work import Step

pytestmark = pytest.mark.long
MB = 10**6
WITHIN, BETWEEN = range(8), range(0, 9, 8)  # the ranks of a domain, and those of two that hold the same heads


def verifying(count):
    return [decoding(slot, drafts=3) for slot in range(count)]


STEPS = {
    "1 request": verifying(1),
    "256 requests": verifying(256),
    "255 and a hand-over": [*verifying(255), prompt(255, 4, TOP_P)],
    "31 and a prompt of 256": [*verifying(31), prompt(31, 256, TOP_P)],
    "32 with suffix drafts": [replace(row, drafts=7, guesses=[1] * 7) for row in verifying(32)],
    "a chunk of 8,192": [prompt(0, 8192)],
}
# Launches by the host, launches in graphs, MB live in an eager step, and MB handed to collectives.
BUDGETS = {
    "1 request": (40, 1250, 10, 4),
    "256 requests": (40, 1250, 1400, 950),
    "255 and a hand-over": (40, 1250, 1400, 950),
    "31 and a prompt of 256": (40, 1350, 180, 400),
    "32 with suffix drafts": (40, 1350, 400, 300),
    "a chunk of 8,192": (12, 1150, 1100, 6800),
}


@contextmanager
def rank(role, layers=48, **settings):
    """It captures only the graphs that are asked for, to save time."""
    plan = build.plan_graphs
    config = EngineConfig(device="cuda:1", tp=8, kv_memory="80GiB", host_kv_memory="0", **settings)
    with FakeCuda() as cuda, patch.object(build, "warm_up", lambda *_, **__: None):
        with patch.object(build, "plan_graphs", lambda *a, **k: plan(*a, **k)._replace(is_lazy=True)):
            runner = seeded_rank(role, config, layers).runner

        def count(name):
            step = Step(STEPS[name], drafting=role == "decode")
            runner.launch(step)()
            with cuda.counting() as eager:
                runner.launch(step, replay=False)()
            with cuda.counting() as counts:
                assert runner.launch(step)().replayed
            counts["bytes"] = eager["bytes"]
            print(name, dict(counts))
            return counts

        yield count


def overruns(count, name):
    counts = count(name)
    spent = {"host": counts["launches"], "graph": counts["replayed_launches"]}
    spent |= {"memory": counts["bytes"] / MB, "collectives": counts[WITHIN] / MB}
    assert all(spent.values()) and not counts["waits"]
    return [kind for (kind, amount), most in zip(spent.items(), BUDGETS[name], strict=True) if amount > most]


def test_a_decoders_steps_keep_to_their_budgets_and_a_sorting_sampler_does_not():
    with rank("decode") as count:
        assert not [(name, over) for name in list(STEPS)[:-1] if (over := overruns(count, name))]
        with patch.object(TritonKernels, "sample", Kernels.sample):
            assert overruns(count, "256 requests") == ["host", "memory"]


def test_a_prefillers_chunk_keeps_to_its_budget():
    with rank("prefill") as count:
        assert not overruns(count, "a chunk of 8,192")


def test_a_rank_sends_only_its_slice_to_the_other_domain_and_sending_all_shows():
    """Its eighth of 1,024 tokens goes out, and it hands in that eighth's sums for both domains."""
    budget = 3 * (1024 // 8) * 4096 * 2  # for the one layer of experts among the first two
    two_domains = {"dp": 2, "nodes": 2, "rendezvous": "unused:1"}

    def whole(self, x, residual, live):
        tokens = self.mesh.data.gather(x)
        outputs = self.mesh.data.scatter_sum(self.experts(tokens, *self.router(tokens, live)))
        return self.mesh.tensor.sum(outputs).add_(residual)

    with rank("decode", layers=2, **two_domains) as count:
        assert count("256 requests")[BETWEEN] == budget
    with patch.object(moe.MixtureOfExperts, "__call__", whole), rank("decode", 2, **two_domains) as count:
        assert count("256 requests")[BETWEEN] == 8 * budget
