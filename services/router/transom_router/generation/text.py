"""Turns tokens into text as they arrive, so that how they were batched never shows."""

from collections.abc import Callable, Sequence

from transom_router.formats.cursor import first_possible_start

_REPLACEMENT = "\ufffd"
_CONTEXT_TOKENS = 4
_MAX_PENDING_TOKENS = 32  # past this, the bytes are not a character in the making


class Detokenizer:
    """Holds back a character until its last byte has come."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int] = (),
        fixed_text: Callable[[int], str] = lambda token: "",
    ) -> None:
        """Some tokenizers drop a text's leading space, so tokens are decoded after a few earlier ones.

        `fixed_text` saves that work for a token which says the same after any whole character.
        """
        self._decode, self._fixed_text = decode, fixed_text
        self._pending: list[int] = []
        self._sent = 0  # characters of the pending tokens
        self._set_context(list(prompt[-_CONTEXT_TOKENS:]))

    def push(self, token: int) -> str:
        if not self._pending and (text := self._fixed_text(token)):
            self._context, self._context_text = [token], text
            return text
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(_REPLACEMENT) and len(self._pending) < _MAX_PENDING_TOKENS:
            whole = text.rstrip(_REPLACEMENT)
            fresh, self._sent = whole[self._sent :], max(self._sent, len(whole))
            return fresh
        fresh = text[self._sent :]
        if text:
            self._set_context(self._pending)
        self._pending, self._sent = [], 0
        return fresh

    @property
    def is_within_character(self) -> bool:
        return bool(self._pending)

    def flush(self) -> str:
        return self._pending_text()[self._sent :]

    def _set_context(self, tokens: list[int]) -> None:
        self._context, self._context_text = tokens, self._decode(tokens)
        if self._context_text.endswith(_REPLACEMENT):  # half a character must not leak into the output
            self._context, self._context_text = [], ""

    def _pending_text(self) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(self._pending)  # byte fallback spoils a whole run of bytes when one is stray


class StopScanner:
    """Holds back what may be the start of a stop string, and ends at the stop that completes first."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.matched: str | None = None

    def push(self, fresh: str, *, may_stop: bool = True) -> str:
        if not self._stops:
            return fresh
        text, old = self._held + fresh, len(self._held)
        found = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if found and may_stop:
            (_, start, self.matched), self._held = min(found), ""
            return text[:start]
        safe = min(first_possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
