"""Compiles llguidance's grammars for a model, alike in the router's check and in a decoder."""

from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from transom.checkpoint.tokenizer import load_tokenizer
from transom.errors import SetupError

STACK_BYTES = 16 << 20  # for threads that compile, which recurses
# A row has an item for each property that may come next. A verbose error would quote the output.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)


class GrammarError(Exception):
    pass


class GrammarCompiler:
    """Its end token is one that the tokenizer lacks, since each request has end tokens of its own."""

    def __init__(self, folder: Path) -> None:
        self.known_tokens = 0
        self._tokenizer: LLTokenizer | str
        try:
            tokenizer = load_tokenizer(folder)
            self.known_tokens = end = max(tokenizer.get_vocab().values()) + 1
            tokenizer.add_special_tokens([f"<|spare {end}|>"])
            self._tokenizer = LLTokenizer(tokenizer.to_str(), eos_token=end)
        except (SetupError, ValueError) as error:  # requests without a grammar can still be served
            self._tokenizer = f"grammars cannot be used with this model's tokenizer: {error}"

    def compile(self, grammar: str) -> LLMatcher:
        if isinstance(self._tokenizer, str):
            raise GrammarError(self._tokenizer)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        check(matcher)
        # Drafts must be taken back, which some options of a client's own grammar rule out.
        trial = matcher.deep_copy()
        if allowed and trial.consume_token(allowed.bit_length() - 1):
            trial.rollback(1)
            check(trial)
        return matcher


def check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(matcher.get_error())
