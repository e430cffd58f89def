"""Whether a model thinks before it answers, and for how long, in the spellings of many APIs."""

from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from transom_router.request.base import Body, Unsupported

# The most tokens of thinking, and its greatest share of the answer. Higher efforts have no bound.
_EFFORTS = {"minimal": (512, 1 / 8), "low": (2048, 1 / 4), "medium": (8192, 1 / 2)}


class Thinking(Body):
    type: Literal["enabled", "adaptive", "auto", "between_tools", "disabled"]
    budget_tokens: int | None = None


class Reasoning(Body):
    unsupported: ClassVar[Unsupported] = {"mode": ("standard",), "experimental": ({},), "exclude": (False,)}

    context: Literal["auto", "all_turns", "current_turn"] = "auto"
    effort: str | None = Field(default=None, max_length=32)
    enabled: bool | None = None
    max_tokens: int | None = None
    summary: str = Field(default="none", validation_alias=AliasChoices("summary", "generate_summary"))


class ThinkingOptions(Body):
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = Field(None, max_length=32)
    thinking_token_budget: int | None = Field(
        None,
        validation_alias=AliasChoices(
            "thinking_token_budget", "thinking_budget", "thinking_budget_tokens", "max_thinking_tokens"
        ),
    )

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort or self.reasoning.effort

    def thinks(self, *, after_tool: bool) -> bool | None:
        """None leaves it to the template."""
        kind, effort = self.thinking.type if self.thinking else None, self.effort
        switches = (
            {None: None, "between_tools": after_tool, "disabled": False}.get(kind, True),
            self.enable_thinking,
            self.reasoning.enabled,
            effort != "none" if effort else None,
        )
        return next((switch for switch in switches if switch is not None), None)

    def thinking_budget(self, max_tokens: int, *, template_reads_effort: bool) -> int | None:
        """A negative budget is no bound. A model that was trained to an effort keeps to it by itself."""
        budgets = (
            self.thinking.budget_tokens if self.thinking else None,
            self.thinking_token_budget,
            self.reasoning.max_tokens,
        )
        if (budget := next((each for each in budgets if each is not None), None)) is not None:
            return budget if budget >= 0 else None
        if template_reads_effort or self.effort not in _EFFORTS:
            return None
        most, share = _EFFORTS[self.effort]
        return min(most, int(max_tokens * share))
