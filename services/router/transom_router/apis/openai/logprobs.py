"""Log probabilities, as chat completions, completions and vLLM list them."""

import codecs
from collections.abc import Sequence

from transom.wire.messages import Score
from transom_router.prompt.vocabulary import Vocabulary
from transom_router.request.base import Json


def _name(spelling: bytes) -> str:
    """A part of a character gets a name of its own, as names are keys."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def chat_logprobs(tokens: Sequence[int], scores: Sequence[Score], vocabulary: Vocabulary) -> Json:
    def entry(token: int, logprob: float) -> Json:
        spelling = vocabulary.spell(token)
        return {"token": _name(spelling), "logprob": logprob, "bytes": list(spelling)}

    content = [
        entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}
        for token, score in zip(tokens, scores, strict=True)
    ]
    return {"content": content, "refusal": None}


def prompt_logprobs(
    tokens: Sequence[int], scores: Sequence[Score], top: int, vocabulary: Vocabulary
) -> list[Json | None]:
    def entry(token: int, logprob: float, rank: int) -> tuple[str, Json]:
        return str(token), {"logprob": logprob, "rank": rank, "decoded_token": _name(vocabulary.spell(token))}

    entries = (
        [entry(token, score.logprob, score.rank)]
        + [entry(*other, rank) for rank, other in enumerate(score.top[:top], 1)]
        for token, score in zip(tokens[1:], scores, strict=True)
    )
    return [None, *map(dict, entries)]


class TextScores:
    """One choice's columns, which also place each token in the text."""

    def __init__(self, vocabulary: Vocabulary, top: int) -> None:
        self._vocabulary, self._top, self._offset = vocabulary, top, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []

    def add(self, tokens: Sequence[int], scores: Sequence[Score | None], prompt: str | None = None) -> None:
        spell = self._vocabulary.spell
        for token, score in zip(tokens, scores, strict=True):
            name, top = _name(spell(token)), None
            if score:
                listed = [*score.top[: self._top], (token, score.logprob)]
                top = {_name(spell(other)): logprob for other, logprob in listed}
            self._rows.append((name, score.logprob if score else None, top, self._offset))
            # A special token is in the text only where the prompt spells it out.
            if not self._vocabulary.is_hidden(token) or (prompt and prompt.startswith(name, self._offset)):
                self._offset += len(self._decoder.decode(spell(token)))
        if prompt is not None:
            self._offset = len(prompt)

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}
