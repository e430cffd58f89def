"""Renders a chat and tokenises it. Only the template and media can produce special tokens: their spellings
in a message stay text. So do markers, but for those that the system and the assistant write."""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from transom.tokenizer import read_named_tokens
from transom.wire.media import Inspected, Media
from transom_router.bodies.base import Json
from transom_router.bodies.openai import ChatPrompt
from transom_router.conversation import describe_tools, in_call_order, join, map_strings, to_fields
from transom_router.errors import ApiError
from transom_router.output.calls import FUNCTION
from transom_router.output.parser import Opening
from transom_router.splice import Run, Splicer
from transom_router.template import compile_template, template_source
from transom_router.vocabulary import Vocabulary


class Prompt(NamedTuple):
    tokens: list[int]
    media: list[Media]
    opening: Opening


class _Masks:
    """Stand in for spellings while the template runs. They are plain, so that no filter changes them."""

    def __init__(self, spellings: re.Pattern[str], cores: Collection[str]) -> None:
        self._spellings, self._cores, self._secret = spellings, cores, secrets.token_hex(12)
        self.used: dict[str, str] = {}

    def hide(self, fields: Json, kept: Collection[str] = ()) -> Json:
        def mask(found: re.Match[str]) -> str:
            return found[0] if found[0] in kept else self._mask(found[0])

        hidden: Json = map_strings(fields, partial(self._spellings.sub, mask))
        return hidden

    def hide_cores(self, owners: Iterable[Json]) -> None:
        """Templates put names and keys in brackets, which could complete a spelling."""

        def mask(text: str) -> str:
            before, bracket, last = text.rpartition("<")
            text = before + bracket + self._mask(last) if last in self._cores else text
            first, bracket, after = text.partition(">")
            return self._mask(first) + bracket + after if first in self._cores else text

        for owner in owners:
            owner["function"] = {key: map_strings(value, mask) for key, value in owner["function"].items()}

    def reveal(self, texts: Iterable[str]) -> list[str]:
        spellings, masks = list(self.used), re.compile(rf"{self._secret}(\d+)x")
        return [masks.sub(lambda found: spellings[int(found[1])], text) for text in texts]

    def _mask(self, spelling: str) -> str:
        return self.used.setdefault(spelling, f"{self._secret}{len(self.used)}x")


class ChatEncoder:
    def __init__(self, folder: Path, vocabulary: Vocabulary) -> None:
        self._vocabulary, source = vocabulary, template_source(folder) or ""
        self._template = compile_template(source, read_named_tokens(folder)) if source else None
        cores = (spelling.removeprefix("<").removesuffix(">") for spelling in vocabulary.special_ids)
        self._cores = {each for core in cores for each in (core, core.removeprefix("/")) if each}
        self._knows_tools = "<tool_call>" in source and "tools" in source
        self._reasons = "think>" in source or "<think>" in vocabulary.markers.ids
        self.writes_xml_calls = self._knows_tools and FUNCTION in source

    def encode(self, chat: ChatPrompt, context: int, inspected: Mapping[str, Inspected]) -> Prompt:
        vocabulary = self._vocabulary
        masks, splicer = _Masks(vocabulary.special, self._cores), Splicer(chat, inspected)
        text = self._render(chat, masks, splicer)
        opening = "answer" if chat.continue_final_message or not self._reasons else _opening(text)
        if not (masks.used or inspected):
            return Prompt(vocabulary.encode(text, context, add_special_tokens=False), [], opening)

        texts, between = self._split(splicer.splice(text))
        ids, *rest = vocabulary.encode_literally(masks.reveal(texts), context)
        for part, following in zip(between, rest, strict=True):
            ids += [part] if isinstance(part, int) else splicer.place(part, len(ids))
            ids += following
        return Prompt(ids, splicer.media(), opening)

    def _render(self, chat: ChatPrompt, masks: _Masks, splicer: Splicer) -> str:
        if self._template is None:
            raise ApiError(400, "this model has no chat template; use /v1/completions", param="messages")
        markers, messages = self._vocabulary.markers.ids, []
        for message in in_call_order(chat.messages):
            fields = to_fields(message, splicer.mark(message.content))
            own = {} if message.role in ("user", "tool") else {"content": fields.pop("content")}
            hidden = masks.hide(fields)
            messages.append({"role": hidden["role"]} | masks.hide(own, markers) | hidden)
        # Tools stay in the prompt, and so in the cache, wherever a call can be ruled out by its token.
        shown = chat.tools if chat.callable or "<tool_call>" in markers else []
        tools = masks.hide({"": [tool.model_dump(exclude_unset=True) for tool in shown]})[""]
        masks.hide_cores([*tools, *(call for message in messages for call in message.get("tool_calls", ()))])
        if not self._knows_tools:
            messages, tools = describe_tools(messages, tools), []
        end = secrets.token_hex(12)
        if chat.continue_final_message:
            messages[-1]["content"] = join(messages[-1]["content"], end)

        variables = masks.hide(chat.template_variables()) | ({"tools": tools} if tools else {})
        variables["add_generation_prompt"] = chat.add_generation_prompt and not chat.continue_final_message
        try:
            text = self._template.render({"tools": None, "documents": None} | variables, messages=messages)
        except Exception as error:  # a template is a program, and fails on odd messages in any way
            reason = masks.reveal([str(error)])[0][:600]
            raise ApiError(
                400, f"the chat template refused the messages: {reason}", param="messages"
            ) from error
        return text.partition(end)[0]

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


def _opening(prompt: str) -> Opening:
    """Think tags also occur in instructions and in the history, so only the prompt's end counts."""
    end = prompt[-64:].rstrip()
    return "reasoning" if end.endswith("<think>") else "answer" if end.endswith("</think>") else "undecided"
