import random

import numpy as np
import torch

from transom.engine.step.batch import Batch, Shape, pack
from transom.engine.step.numbers import numbers_of
from transom.engine.step.slots import Slots
from transom.kernels.cpu.backend import CpuKernels
from transom.kernels.reference import Kernels
from transom.wire.work import FED_BACK, NO_PAGES, Row, Step


def random_row(rng, slot):
    tokens = rng.choice([[FED_BACK], rng.choices(range(99), k=rng.randint(1, 12))])
    guesses = rng.choices(range(99), k=rng.choice([0, 0, 5])) if len(tokens) == 1 else []
    drafts = len(guesses) or rng.choice([0, 2]) * (len(tokens) == 1)
    start, firsts = rng.randrange(40), (rng.randrange(50), rng.randrange(9))
    return Row(
        slot, start, tokens, NO_PAGES, NO_PAGES, *firsts, None, 0, None, drafts=drafts, guesses=guesses
    )


def test_the_cpu_resolves_a_padded_step_as_the_reference_does():
    rng, slots = random.Random(0), Slots(9, 64, 4, 2, torch.device("cpu"))
    for _ in range(100):
        for tensor in slots.state[:3]:
            tensor.random_(40, generator=torch.Generator().manual_seed(rng.randrange(999)))
        rows = [random_row(rng, slot) for slot in rng.sample(range(9), rng.randint(1, 9))]
        rows.sort(key=lambda row: len(row.tokens))
        shape, spare = Shape.of(Step(rows).outline(), [0]), rng.randrange(3)
        sizes = ("tokens", "rows", "decode_rows", "prompt_rows")
        shape = shape._replace(**{name: getattr(shape, name) + spare for name in sizes})
        results = []
        for kernels in (Kernels(), CpuKernels(1)):
            packed = torch.from_numpy(pack(rows, numbers_of(rows), shape, [0], slots.spare).astype(np.int64))
            pools = slots.resolve(Batch(packed, shape), kernels)
            names = ("write_slots", "lengths", "table_rows", "first_positions")
            results.append(
                [packed.tolist(), *(getattr(pool, name).tolist() for pool in pools for name in names)]
            )
        assert results[0] == results[1]
