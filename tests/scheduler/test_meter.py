import random

import pytest

from transom.scheduler.meter import Meter, step_work
from transom.wire.work import Row


@pytest.mark.parametrize("prices", [(2e-3, 1e-5, 1.5e-10, 2e-4, 2e-9), (0.03, 2e-3, 1e-7, 2e-3, 1e-6)])
def test_a_worker_learns_its_prompt_times_despite_noise_and_stalls(prices):
    rng, meter = random.Random(0), Meter(8192)

    def step(start, tokens):
        rows = [Row(0, start, [0] * tokens, (0, []), (0, []), 0, 0, None, 0, None)]
        return rows, sum(price * amount for price, amount in zip(prices, step_work(rows), strict=True))

    for number in range(200):
        rows, seconds = step(rng.randrange(200_000), rng.choice([2, 100, 2000, 8192]))
        meter.count_step(rows, seconds * (30 if number % 50 == 25 else rng.uniform(0.9, 1.1)))
    for start, tokens in [(0, 8192), (150_000, 8192), (50_000, 300)]:
        expected = step(start, tokens)[1]
        assert meter.rates.prompt_seconds(start, start + tokens + 1) == pytest.approx(expected, rel=0.15)
