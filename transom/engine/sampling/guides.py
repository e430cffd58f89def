"""Follows each request's grammar, and says which tokens may come next.

Masks are made after a step's forward pass is queued, from the tokens and drafts of the step before. So the
device keeps working meanwhile.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray
from torch import Tensor

from transom.checkpoint.grammar import GrammarCompiler, GrammarError, check
from transom.kernels.device import download
from transom.wire.work import Row

_COMPILED_GRAMMARS = 128


@dataclass(slots=True)
class _Guide:
    grammar: str
    output: Sequence[int]  # from before it took its slot
    matcher: LLMatcher | None = None
    pending: Callable[[], tuple[list[int], list[int]]] | None = None  # its last step's tokens and drafts


class Guides:
    def __init__(self, compiler: GrammarCompiler, vocab_size: int) -> None:
        self._compile = lru_cache(_COMPILED_GRAMMARS)(compiler.compile)
        self._vocab_size, self._known = vocab_size, min(vocab_size, compiler.known_tokens)
        self._guides: dict[int, _Guide] = {}  # by slot

    def prepare(self, grammar: str) -> None:
        """Compile ahead, on any thread. An error shows at the request's first token."""
        with suppress(GrammarError):
            self._compile(grammar)

    def masks(self, rows: Sequence[Row]) -> tuple[dict[int, NDArray[np.uint8]], dict[int, str]]:
        """For rows that sample: a bit for each token by line of logits, and what went wrong by slot."""
        masks: dict[int, NDArray[np.uint8]] = {}
        errors, line = {}, 0
        for row in rows if self._guides or [row for row in rows if row.grammar] else ():
            if row.history is not None:
                self._guides.pop(row.slot, None)
                if row.grammar:
                    self._guides[row.slot] = _Guide(row.grammar, row.history[row.prompt_length :])
            if (guide := self._guides.get(row.slot)) and row.sampling:
                try:
                    masks.update(enumerate(self._advance(guide, row, row.sampling.stop_token_ids), line))
                except GrammarError as error:
                    errors[row.slot] = str(error).partition("\n")[0]
            line += 1 + row.drafts
        return masks, errors

    def follow(self, rows: Sequence[Row], sampled: Callable[[], list[list[int]]], upcoming: Tensor) -> None:
        """Call it once the step has drafted. `upcoming` has each slot's next token and its drafts."""
        if not self._guides or not any(row.slot in self._guides for row in rows):
            return
        used = upcoming[: max(row.slot for row in rows) + 1]
        tokens, drafts = cache(sampled), cache(download(used[:, 1:].clone()))

        def outcome(line: int, slot: int) -> tuple[list[int], list[int]]:
            return tokens()[line], drafts()[slot]

        for line, row in enumerate(rows):
            if guide := self._guides.get(row.slot):
                guide.pending = partial(outcome, line, row.slot)

    def _advance(self, guide: _Guide, row: Row, ends: Collection[int]) -> list[NDArray[np.uint8]]:
        """A draft that the grammar forbids is never accepted, so the lines after it need no mask."""
        matcher = guide.matcher = guide.matcher or self._compile(guide.grammar).deep_copy()
        output, drafts = guide.pending() if guide.pending else (guide.output, [])
        if any(token in ends for token in output):
            return []  # this step was planned before the request's end was known
        matcher.consume_tokens([token for token in output if token >= 0])
        masks = [self._mask(matcher, ends)]
        for draft in row.guesses or drafts[: row.drafts]:
            if draft in ends or not masks[-1][draft >> 3] >> (draft & 7) & 1:
                break
            matcher.consume_token(draft)
            masks.append(self._mask(matcher, ends))
        matcher.rollback(len(masks) - 1)
        return masks

    def _mask(self, matcher: LLMatcher, ends: Collection[int]) -> NDArray[np.uint8]:
        """A model may have more tokens than its tokenizer, and those are never allowed."""
        allowed, known = np.zeros(-(-self._vocab_size // 8), np.uint8), -(-self._known // 8)
        allowed[:known] = np.frombuffer(matcher.compute_bitmask(), np.uint8)[:known]
        check(matcher)
        allowed[known - 1] &= 0xFF >> (-self._known % 8)
        for token in ends if matcher.is_accepting() else ():
            allowed[token >> 3] |= 1 << (token & 7)
        if not allowed.any():
            raise GrammarError("no token can continue the output")
        return allowed
