"""Gives a step its drafts. A row's come from the model's draft layers or are guesses, and never both."""

from transom.scheduler.drafts.guesser import Guesser
from transom.scheduler.drafts.layers import DraftPolicy
from transom.scheduler.request import Planned
from transom.settings.engine import Drafting
from transom.wire.work import Step, StepResult


class Drafts:
    def __init__(self, mode: Drafting, layers: int) -> None:
        self.guesser, self.policy, self._layers = Guesser(mode), DraftPolicy(mode, layers), layers

    def make_step(self, planned: list[Planned], room: int, drafting: bool | None) -> Step:
        """Guesses may add `room` tokens. `drafting` is another cache domain's choice for the layers."""
        self.guesser.add_guesses(planned, room, self.policy.accepted_in_a_row)
        rows = [row for _, row in planned]
        drafts = self.policy.choose(rows, drafting)
        for request, row in planned if self._layers else ():
            if request.seat:
                request.seat.drafts = drafts if row.sampling else 0
        return Step(rows, drafts > 0)

    def count_step(self, step: Step, result: StepResult, tokens: int, seconds: float) -> None:
        self.policy.count_step(step, result.tokens, seconds)
        self.guesser.count_step(step, result, tokens, seconds)
