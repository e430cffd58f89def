"""The parts of a message's content, in OpenAI's, Xiaomi's and vLLM's spellings."""

import re
from base64 import b64decode
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import BeforeValidator

from transom.checkpoint.spec import MediaKind
from transom.wire.media import MediaOptions

_KINDS: dict[str, MediaKind] = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
}
_UNSUPPORTED: tuple[str, ...] = (
    "max_frames",
    "max_tokens_per_frame",
    "max_image_tokens",
    "max_pixels",
    "min_pixels",
)
_UNSUPPORTED += ("max_dynamic_patch", "min_dynamic_patch")
_MOST_URL_CHARACTERS = 32_768
_LEAST_FPS, _MOST_FPS = 0.01, 60
_TEXT_FILE = re.compile(
    r"data:(?:text/|application/(?:json|xml|yaml|x-yaml|javascript))[^,]{0,200};base64,", re.IGNORECASE
)


@dataclass(frozen=True, eq=False, slots=True)
class MediaPart:
    kind: MediaKind | Literal["file", "tool", "faulty"]  # these three give their place to a text
    source: str
    options: MediaOptions
    origin: str = ""  # its place in the request
    name: str = ""  # of a file, of a tool that is referred to, or of a fault

    @property
    def url(self) -> str:
        """Empty if the request holds the bytes."""
        return self.source if self.source[:8].lower().startswith(("http://", "https://")) else ""


Content = str | list[str | MediaPart]


def read_part(part: Any) -> str | MediaPart:
    if isinstance(part, str | MediaPart):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("text", "refusal") and isinstance(text := part.get(kind), str):
        return text
    if isinstance(kind, str) and kind not in _KINDS and isinstance(text := part.get("text"), str):
        return text  # as in another API
    if kind == "file" and isinstance(file := part.get(kind), dict):
        return file_part(str(file.get("file_data") or ""), str(file.get("filename") or ""))
    if kind == "tool_reference" and isinstance(name := part.get("name", part.get("tool_name")), str) and name:
        return MediaPart("tool", "", MediaOptions(), name=name)
    if isinstance(kind, str) and kind not in (*_KINDS, "text", "refusal"):
        return unknown_part(kind)
    if not isinstance(kind, str) or kind not in _KINDS:
        known = f"text with a text string, or one of {', '.join(_KINDS)}"
        raise ValueError(f"a part must be {known}; this one has type {kind!r:.100}")
    fields = part[kind] if isinstance(part.get(kind), dict) else {"url": part.get(kind)}
    source = fields.get("url") or fields.get("data")
    if not isinstance(source, str) or not source.strip():
        raise ValueError(f"a part of type {kind} needs {kind}.{'data' if kind == 'input_audio' else 'url'}")
    media = MediaPart(_KINDS[kind], source.strip(), _options(_KINDS[kind], part | fields))
    if len(media.url) > _MOST_URL_CHARACTERS:
        raise ValueError(f"a URL may have at most {_MOST_URL_CHARACTERS} characters")
    return media


def media_part(kind: str, url: str, origin: str, detail: str = "auto") -> MediaPart:
    try:
        part = read_part({"type": kind, kind: {"url": url, "detail": detail}})
    except ValueError as error:
        return MediaPart("faulty", "", MediaOptions(), origin, str(error))
    assert isinstance(part, MediaPart)
    return replace(part, origin=origin)


def file_part(source: str, name: str = "", origin: str = "") -> str | MediaPart:
    """A text, a picture or a sound may be sent as a file too."""
    if header := _TEXT_FILE.match(source):
        with suppress(ValueError):
            text = b64decode(source[header.end() :] + "==").decode("utf-8-sig", errors="replace")
            return "\n".join(filter(None, (name, text))) + "\n"
    for kind in _KINDS.values():
        if source.startswith(f"data:{kind}/"):
            return MediaPart(kind, source, MediaOptions(), origin)
    is_pdf = source.startswith("data:application/pdf")
    return MediaPart("file", source, MediaOptions(), origin, name[:256] or "PDF" * is_pdf)


def unknown_part(kind: str, origin: str = "") -> MediaPart:
    return MediaPart("faulty", "", MediaOptions(), origin, f"the type {kind[:100]!r} is not known here")


def simplest(parts: list[str | MediaPart]) -> Content:
    """Agents send one text now plain and now as a part, and both must give the same prompt."""
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


def on_new_lines(*contents: Content) -> Content:
    """One content from several, which a template that joins parts with nothing must not run together."""
    parts: list[list[str] | MediaPart] = []  # a text as its lines, since joining each at once is quadratic
    for content in contents:
        for index, part in enumerate([content] if isinstance(content, str) else content):
            if not isinstance(part, str):
                parts.append(part)
            elif not index and parts and isinstance(parts[-1], list):
                parts[-1].append(part)
            else:
                parts.append([part])
    return simplest(["\n".join(part) if isinstance(part, list) else part for part in parts])


def text_as_list(kind: str, parts: Any) -> BeforeValidator:
    """Lets plain text stand for a list of `parts` with one of this kind."""
    return BeforeValidator(lambda v: [{"type": kind, "text": v}] if isinstance(v, str) else v, str | parts)


def _options(kind: MediaKind, fields: dict[str, Any]) -> MediaOptions:
    for name, known in (
        ("detail", ("auto", "low", "high", "original")),
        ("media_resolution", ("default", "max")),
    ):
        if fields.get(name) not in (None, *known):
            raise ValueError(f"{name} must be one of {', '.join(known)}")
    if given := [name for name in _UNSUPPORTED if fields.get(name) is not None]:
        raise ValueError(f"{given[0]} is not supported")
    fps = fields.get("fps") if kind == "video" else None
    if fps is not None and not (type(fps) in (int, float) and _LEAST_FPS <= fps <= _MOST_FPS):
        raise ValueError(f"fps must be a number from {_LEAST_FPS} to {_MOST_FPS}")
    return MediaOptions(fps and float(fps), kind != "audio" and fields.get("detail") == "low")
