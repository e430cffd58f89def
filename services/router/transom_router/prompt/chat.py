"""Renders a chat and tokenises it. Only the template and media can produce special tokens: their spellings
in a message stay text. So do markers, but for think and tool tags that the system and the assistant write."""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from transom.checkpoint.tokenizer import read_named_tokens
from transom.wire.media import Inspected, Media
from transom_router.errors import ApiError
from transom_router.formats.calls import Opening
from transom_router.formats.format import Format
from transom_router.prompt.conversation import (
    as_parts,
    describe_tools,
    in_call_order,
    join,
    map_strings,
    to_fields,
)
from transom_router.prompt.splice import Run, Splicer
from transom_router.prompt.template import template_source
from transom_router.prompt.template_traits import ChatTemplate
from transom_router.prompt.turns import alternate, place_system_messages
from transom_router.prompt.vocabulary import Vocabulary
from transom_router.request.base import Json
from transom_router.request.chat import ChatPrompt
from transom_router.request.toolbox import HOW_TO_CALL_MARK, OWN_TAGS
from transom_router.request.tools import Function


class Prompt(NamedTuple):
    tokens: list[int]
    media: list[Media]
    opening: Opening


class _Masks:
    """Break spellings while the template runs. They are plain, so that no filter changes them.

    Templates sort keys, so a mask sorts as what it replaces: `=` is next to `>`, and spaces next to nothing.
    """

    def __init__(self, spellings: re.Pattern[str], cores: Collection[str]) -> None:
        self._spellings, self._cores, self._secret = spellings, cores, f"={secrets.randbits(96)}"
        self.used: dict[str, str] = {}  # by the text that each replaces

    def hide(self, fields: Json, kept: Collection[str] = ()) -> Json:
        def mask(found: re.Match[str]) -> str:
            return found[0] if found[0] in kept else self._mask(found[0])

        hidden: Json = map_strings(fields, partial(self._spellings.sub, mask))
        return hidden

    def hide_cores(self, owners: Iterable[Json]) -> None:
        """Templates put names and keys in brackets, which could complete a spelling."""

        def mask(text: str) -> str:
            before, bracket, last = text.rpartition("<")
            text = before + bracket + last + self._mask("") if last in self._cores else text
            first, bracket, after = text.partition(">")
            return first + self._mask("") + bracket + after if first in self._cores else text

        for owner in owners:
            owner["function"] = {key: map_strings(value, mask) for key, value in owner["function"].items()}

    def hide_end(self, text: str, starts: Collection[str], longest: int) -> str:
        """Templates trim parts and join them, so the next part could complete a spelling."""
        end = len(text.rstrip())
        for start in range(max(0, end - longest), end):
            if text[start:end] in starts:
                return text[:start] + self._mask(text[start:end]) + text[end:]
        return text

    def reveal(self, texts: Iterable[str]) -> list[str]:
        hidden = {mask: text for text, mask in self.used.items()}
        masks = re.compile(rf"  {self._secret}=|{self._secret}\d+=")
        return [masks.sub(lambda found: hidden.get(found[0], ""), text) for text in texts]

    def _mask(self, spelling: str) -> str:
        """In place of its last character, unless the others are a spelling too."""
        kept = "" if self._spellings.search(spelling[:-1] + "=") else spelling[:-1]
        mask = f"{self._secret}{len(self.used)}=" if spelling else f"  {self._secret}="
        return kept + self.used.setdefault(spelling[len(kept) :], mask)


class ChatEncoder:
    def __init__(self, folder: Path, vocabulary: Vocabulary) -> None:
        self._vocabulary, named = vocabulary, read_named_tokens(folder)
        plain, for_tools = template_source(folder), template_source(folder, "tool_use")
        form = self._format = vocabulary.format
        self._plain = ChatTemplate(plain, named, form) if plain else None
        self._for_tools = (
            ChatTemplate(for_tools, named, form, is_for_tools=True) if for_tools else self._plain
        )
        self._own_tags = set(filter(OWN_TAGS.match, vocabulary.markers.ids))
        cores = (spelling.removeprefix("<").removesuffix(">") for spelling in vocabulary.special_ids)
        self._cores = {each for core in cores for each in (core, core.removeprefix("/")) if each}
        self._starts = {each[:end] for each in vocabulary.special_ids for end in range(1, len(each))}
        self._longest_start = max(map(len, self._starts), default=0)
        self.reasons = form.reasons(plain or "")
        self.reads_effort = bool(self._plain and self._plain.reads_effort)
        self.reads_date = any(each and each.reads_date for each in (self._plain, self._for_tools))

    def encode(
        self, chat: ChatPrompt, context: int, inspected: Mapping[str, Inspected], now: datetime | None = None
    ) -> Prompt:
        vocabulary, form = self._vocabulary, self._format
        tools = chat.toolbox.listed if chat.callable or form.can_forbid_calls else []
        if (template := self._for_tools if tools or chat.callable else self._plain) is None:
            raise ApiError(400, "this model has no chat template; use /v1/completions", param="messages")
        masks, splicer = _Masks(vocabulary.special, self._cores), Splicer(inspected, vocabulary.special_ids)
        messages = list(self._messages(chat, template, masks, splicer, has_tools=bool(tools)))
        text = _render(chat, template, form, masks, messages, tools, now or datetime.now())
        opening = "answer" if chat.continue_final_message or not template.reasons else form.opening(text)
        if not (masks.used or inspected):
            return Prompt(vocabulary.encode(text, context, add_special_tokens=False), [], opening)

        texts, between = self._split(splicer.splice(text))
        ids, *rest = vocabulary.encode_literally(masks.reveal(texts), context)
        for part, following in zip(between, rest, strict=True):
            ids += [part] if isinstance(part, int) else splicer.place(part, len(ids))
            ids += following
        return Prompt(ids, splicer.media(), opening)

    def _messages(
        self, chat: ChatPrompt, template: ChatTemplate, masks: _Masks, splicer: Splicer, *, has_tools: bool
    ) -> Iterator[Json]:
        for index, message in enumerate(
            in_call_order(place_system_messages(chat.messages, template, has_tools))
        ):
            place = template.place_of(message.role, is_first=not index, has_calls=bool(message.tool_calls))
            content = splicer.mark(message.content, keep_parts=template.reads_parts(place, has_tools))
            for part in as_parts(content)[:-1]:
                if "text" in part:
                    part["text"] = masks.hide_end(part["text"], self._starts, self._longest_start)
            content = map_strings(
                content, lambda text: text.replace(HOW_TO_CALL_MARK, self._format.how_to_call)
            )
            fields = to_fields(message, content)
            own = {} if message.role in ("user", "tool") else {"content": fields.pop("content")}
            hidden = masks.hide(fields)
            yield {"role": hidden["role"]} | masks.hide(own, self._own_tags) | hidden

    def _split(self, parts: Iterable[str | int | Run]) -> tuple[list[str], list[int | Run]]:
        """Plain texts, and the special token or the run of pads that stands between each two."""
        texts, between = [""], list[int | Run]()
        for part in parts:
            if isinstance(part, str):
                first, *rest = self._vocabulary.special.split(part)
                texts[-1] += first
                between += map(self._vocabulary.special_ids.__getitem__, rest[::2])
                texts += rest[1::2]
            else:
                between.append(part)
                texts.append("")
        return texts, between


def _render(
    chat: ChatPrompt,
    template: ChatTemplate,
    form: Format,
    masks: _Masks,
    messages: list[Json],
    shown: list[Function],
    now: datetime,
) -> str:
    functions = (form.fit_function(each.model_dump(exclude_unset=True)) for each in shown)
    tools = [masks.hide({"type": "function", "function": function}) for function in functions]
    masks.hide_cores([*tools, *(call for message in messages for call in message.get("tool_calls", ()))])
    if not template.knows_tools:
        messages, tools = describe_tools(messages, tools, template.shows_system("first system", False)), []
    messages = form.fit_messages(messages)
    if template.needs_alternation:
        messages = alternate(messages)
    end = secrets.token_hex(12)
    if chat.continue_final_message:
        messages[-1]["content"] = join(messages[-1]["content"], end)

    effort = chat.effort or ("none" if chat.never_thinks else "")
    for_effort = form.effort_variables(effort) if effort else {}
    variables = masks.hide(chat.template_variables(for_effort)) | ({"tools": tools} if tools else {})
    variables["add_generation_prompt"] = chat.add_generation_prompt and not chat.continue_final_message
    try:
        text = template.render(messages, variables, now)
    except Exception as error:  # a template is a program, and fails on odd messages in any way
        reason = masks.reveal([str(error)])[0][:600]
        raise ApiError(400, f"the chat template refused the messages: {reason}", param="messages") from error
    if chat.continue_final_message and end not in text:
        raise ApiError(400, "the chat template does not show the message to be continued", param="messages")
    return text.partition(end)[0]
