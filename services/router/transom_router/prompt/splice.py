"""Puts media into a prompt: a mark stands for each item in the template, and its layout then replaces it."""

import re
import secrets
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from transom.wire.media import Inspected, Media, Pads
from transom_router.errors import ApiError
from transom_router.request.parts import MediaPart


class Run(NamedTuple):
    name: str
    pads: Pads


class Splicer:
    def __init__(self, inspected: Mapping[str, Inspected], special_ids: Mapping[str, int]) -> None:
        self._inspected, self._special_ids = inspected, special_ids
        self._mark = f"\ue001{secrets.token_hex(8)}"
        self._runs: dict[str, list[tuple[int, int]]] = {}

    def mark(self, content: str | list[str | MediaPart], *, keep_parts: bool) -> str | list[dict[str, Any]]:
        """For a template that takes no parts, texts become lines of one, as in vLLM."""
        if isinstance(content, str):
            return content
        parts: list[dict[str, Any]] = []
        for is_text, group in groupby(content, lambda part: isinstance(part, str)):
            if is_text:
                texts = list(map(str, group))
                parts += [
                    {"type": "text", "text": text} for text in (texts if keep_parts else ["\n".join(texts)])
                ]
            for part in () if is_text else group:
                assert isinstance(part, MediaPart)
                name = part.origin
                parts += [{"type": part.kind}] if keep_parts and self._inspected[name].placeholder else []
                parts.append({"type": "text", "text": self._mark_of(name)})
        return parts if keep_parts and parts else "".join(part["text"] for part in parts)

    def splice(self, text: str) -> Iterator[str | int | Run]:
        marks = {self._mark_of(name): name for name in self._inspected}
        for mark, name in marks.items():
            if text.count(mark) != 1:
                raise ApiError(400, f"{name}: the chat template cannot show media there", param=name)
        placeholders = self._placeholders()
        parts = re.split(f"({'|'.join(map(re.escape, [*marks, *placeholders])) or '(?!)'})", text)
        # A placeholder stands before its mark, but a template may put those of a tool's result after it all.
        places, later = dict[int, str](), list[int]()
        for at in reversed(range(1, len(parts), 2)):
            if name := marks.get(parts[at], ""):
                parts[at], place = "", at
                if self._inspected[name].placeholder:
                    follows_one = at > 1 and parts[at - 2] in placeholders and not parts[at - 1].strip()
                    place = at - 2 if follows_one else later.pop(0) if later else at
                places[place] = name
            elif at not in places and parts[at] in self._special_ids:  # any other may be a user's text
                later.append(at)
        for at, part in enumerate(parts):
            if name := places.get(at, ""):
                layout = self._inspected[name].layout
                yield from (Run(name, each) if isinstance(each, Pads) else each for each in layout)
            else:
                yield part

    def place(self, run: Run, position: int) -> list[int]:
        self._runs.setdefault(run.name, []).append((position, run.pads.rows))
        return [run.pads.token] * run.pads.rows

    def media(self) -> list[Media]:
        return [
            Media(name, item.key, runs, item.pieces, item.use)
            for name, runs in self._runs.items()
            for item in [self._inspected[name]]
        ]

    def _mark_of(self, name: str) -> str:
        return f"{self._mark}{name}\ue001"

    def _placeholders(self) -> set[str]:
        """As they are published, and as this model's tokenizer spells the tokens that they may be."""
        items = [item for item in self._inspected.values() if item.placeholder]
        tokens = {part.token if isinstance(part, Pads) else part for item in items for part in item.layout}
        spelled = {spelling for spelling, token in self._special_ids.items() if token in tokens}
        return spelled | {item.placeholder for item in items}
