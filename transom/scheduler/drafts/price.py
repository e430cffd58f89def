"""What a guess costs, learnt by timing steps with and without guesses."""

from collections import defaultdict, deque
from statistics import median
from typing import NamedTuple

from transom.wire.work import MOST_GUESSES

# In each period, a few steps have no guesses and a few have likely ones, so that both times stay known.
_PERIOD_STEPS, _PLAIN_STEPS, _TRIAL_STEPS = 128, range(1, 3), range(4, 6)
_TRIAL_CHANCE, _LEAST_CHANCE = 0.5, 0.15
_MARGIN = 1.1  # over plain decoding, since times are noisy and chances are estimates
_FEWEST_TIMINGS, _TIMINGS, _PLAIN_TIMINGS = 3, 7, 3
_ALIKE = 1 / 16  # steps whose tokens differ by less take about as long


class TimedStep(NamedTuple):
    rows: int
    tokens: int  # as it was planned, before its guesses
    guesses: int  # the tokens that they added
    runs_draft_layers: bool
    yielded: int  # by all the cache domains that it held up
    seconds: float


class Offer(NamedTuple):
    least_chance: float
    tokens: int  # that guesses may add to the step


class GuessPrice:
    """A guess pays if its chance is above its price: the tokens that the time it adds would yield."""

    def __init__(self) -> None:
        # Batches within a factor of two count as one.
        self._prices: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS))
        self._plain: deque[TimedStep] = deque(maxlen=_PLAIN_TIMINGS)
        self._step_in_period = 0

    def next_offer(self, rows: int) -> Offer:
        step = self._step_in_period = (self._step_in_period + 1) % _PERIOD_STEPS
        prices, trial = self._prices[rows.bit_length()], Offer(_TRIAL_CHANCE, max(MOST_GUESSES, rows // 2))
        if step in _PLAIN_STEPS:
            return trial._replace(tokens=0)
        if len(prices) < _FEWEST_TIMINGS:
            return trial
        price = max(_LEAST_CHANCE, median(prices))
        return trial if step in _TRIAL_STEPS and price > _TRIAL_CHANCE else Offer(price, rows * MOST_GUESSES)

    def count(self, step: TimedStep) -> None:
        prices = self._prices[step.rows.bit_length()]
        if not step.guesses:
            self._plain.append(step)
        elif alike := [plain for plain in self._plain if _are_alike(plain, step)]:
            seconds = median(plain.seconds for plain in alike)
            plain_rate = median(plain.yielded for plain in alike) / seconds
            best_rate = max(step.yielded / step.seconds, _MARGIN * plain_rate)
            prices.append((step.seconds - seconds) / step.guesses * best_rate)
        elif len(prices) < _FEWEST_TIMINGS and self._step_in_period > _TRIAL_STEPS.stop:
            self._step_in_period = 0  # so that there soon is a time to compare with


def _are_alike(one: TimedStep, other: TimedStep) -> bool:
    is_near = abs(one.tokens - other.tokens) <= _ALIKE * one.tokens
    return is_near and one.runs_draft_layers == other.runs_draft_layers
