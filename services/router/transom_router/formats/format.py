"""What an output format provides. Each is a file in `outputs/`, and one is chosen for a model at start."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from transom_router.formats.call_grammar import CallGrammar
from transom_router.formats.calls import Opening, Syntax
from transom_router.formats.grammars import Demand, Grammar
from transom_router.formats.parser import Parser
from transom_router.formats.pieces import Brackets, Markers
from transom_router.request.base import Json


class Sample(NamedTuple):
    """A chat template, and how it shows a turn that thinks THOUGHT, says TEXT and calls `f(KEY="VALUE")`."""

    source: str
    shown: str  # empty if it refuses the turn
    is_for_tools: bool


class Format(ABC):
    # The tags that steer a model. Those that its tokenizer has are made special tokens.
    spellings: ClassVar[tuple[str, ...]]
    brackets: ClassVar[Brackets] = Brackets()
    # Tokens that end an answer, and tokens that never do, whatever the configs say.
    stops: ClassVar[tuple[str, ...]] = ()
    never_stops: ClassVar[tuple[str, ...]] = ()
    how_to_call: ClassVar[str]  # told with a late tool, if the template has listed none
    call_grammar: ClassVar[type[CallGrammar]]

    def __init__(self, markers: Markers) -> None:
        self.markers = markers

    @classmethod
    @abstractmethod
    def fits(cls, sample: Sample) -> bool: ...

    @classmethod
    def knows_tools(cls, source: str) -> bool:
        """If the template does not, tools are described in the system message."""
        return "tools" in source

    def reasons(self, source: str) -> bool:
        return True

    def reads_effort(self, source: str) -> bool:
        """If the template does not, an effort sets a thinking budget."""
        return "reasoning_effort" in source

    def effort_variables(self, effort: str) -> Json:
        """An API's effort, in the template's words."""
        return {}

    def fit_messages(self, messages: list[Json]) -> list[Json]:
        """For a template that would refuse or lose some. Markers that are added here become tokens."""
        return messages

    def fit_function(self, function: Json) -> Json:
        return function

    @abstractmethod
    def opening(self, prompt: str) -> Opening:
        """Where a prompt leaves a model that reasons."""

    @abstractmethod
    def closing(self, *, may_call: bool) -> str:
        """What ends the reasoning when its budget is spent."""

    @property
    def call_token(self) -> int | None:
        """A token without which no call begins."""
        return self.markers.ids.get(self.brackets.call)

    @property
    def can_forbid_calls(self) -> bool:
        """By that token or by its grammar. Then tools stay in the prompt, and so in the cache."""
        return self.call_token is not None

    @abstractmethod
    def parser(self, syntax: Syntax) -> Parser | None:
        """None if all of the output is text."""

    @abstractmethod
    def grammar(self, writer: Grammar, demand: Demand) -> str:
        """The rule for a whole output. Empty if the model is free."""
