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
    def __init__(self, inspected: Mapping[str, Inspected]) -> None:
        self._inspected = inspected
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
                parts += [{"type": part.kind}] if self._inspected[name].placeholder else []
                parts.append({"type": "text", "text": f"{self._mark}{name}\ue001"})
        is_list = (keep_parts and parts) or not all("text" in part for part in parts)
        return parts if is_list else "".join(part["text"] for part in parts)

    def splice(self, text: str) -> Iterator[str | int | Run]:
        *pieces, last = re.split(f"{self._mark}([a-z0-9.]+)\ue001", text)
        shown = pieces[1::2]
        for name in self._inspected:
            if shown.count(name) != 1:
                raise ApiError(400, f"{name}: the chat template cannot show media there", param=name)
        for before, name in zip(pieces[::2], shown, strict=True):
            item = self._inspected[name]
            yield before.removesuffix(item.placeholder)
            yield from (Run(name, part) if isinstance(part, Pads) else part for part in item.layout)
        yield last

    def place(self, run: Run, position: int) -> list[int]:
        self._runs.setdefault(run.name, []).append((position, run.pads.rows))
        return [run.pads.token] * run.pads.rows

    def media(self) -> list[Media]:
        return [
            Media(name, item.key, runs, item.pieces, item.use)
            for name, runs in self._runs.items()
            for item in [self._inspected[name]]
        ]
