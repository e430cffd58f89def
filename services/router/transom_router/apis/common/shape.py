"""What the answers of all APIs have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field
from typing import ClassVar

from transom.wire.media import Inspected
from transom_router.errors import ApiError
from transom_router.formats.pieces import merged
from transom_router.generation.choice import Choice, Delta
from transom_router.request.base import Json


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass(frozen=True)
class Answer:
    id: str
    model: str
    choices: Sequence[Choice]
    media: Collection[Inspected]
    created: int = field(default_factory=lambda: int(time.time()))

    def total(self, name: str) -> int:
        """A field of the prompts' reports."""
        return sum(getattr(choice.report, name) for choice in self.choices if choice.stands_for_prompt)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(choice.prompt) for choice in self.choices if choice.stands_for_prompt)

    @property
    def output_tokens(self) -> int:
        return sum(len(choice.output) for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    def media_tokens(self) -> Counter[str]:
        tokens: Counter[str] = Counter()
        for item in self.media:
            tokens[f"{item.use.kind}_tokens"] += sum(item.pieces) - item.audio_rows
            tokens += Counter(audio_tokens=item.audio_rows)
        return tokens

    def kv_report(self) -> Json:
        first = asdict(self.choices[0].report)
        report = {
            name: self.total(name) if isinstance(value, int) else value for name, value in first.items()
        }
        for name in ("transferred_bytes", "migrations"):
            report[name] = sum(getattr(choice.report, name) for choice in self.choices)
        return report

    def joined(self, deltas: Sequence[Delta]) -> list[Delta]:
        """One for each choice."""
        own: list[list[Delta]] = [[] for _ in self.choices]
        for delta in deltas:
            own[delta.choice].append(delta)
        return [
            Delta(
                choice.index,
                merged([piece for part in parts for piece in part.pieces]),
                choice.output,
                [score for part in parts for score in part.scores],
                choice.finish,
            )
            for choice, parts in zip(self.choices, own, strict=True)
        ]


class Shape(ABC):
    """It gives either `whole`, or `events` for each batch and then `closing` or `failure`."""

    names_events: ClassVar[bool] = True  # a stream of unnamed ones ends with [DONE]

    def __init__(self, answer: Answer) -> None:
        self.answer = answer

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> Json: ...

    @abstractmethod
    def events(self, deltas: Sequence[Delta]) -> list[Json]: ...

    @abstractmethod
    def closing(self) -> list[Json]: ...

    def keep_alive(self) -> list[Json]:
        """Events that add nothing to the answer. Without any, a silent stream gets a comment."""
        return []

    def streams(self, error: ApiError) -> bool:
        """Whether a stream that has not begun should begin, to report this as an event."""
        return False

    def refusal(self, error: ApiError) -> Json:
        return error.body()

    def failure(self, error: ApiError) -> list[Json]:
        return [self.refusal(error)]
