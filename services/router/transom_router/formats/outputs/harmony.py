"""Harmony, the format of gpt-oss. A call's recipient may also precede its channel.

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...<|return|>
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{"KEY": VALUE}<|call|>
"""

import json
import re
from types import MappingProxyType
from typing import Any

from transom_router.formats.call_grammar import CallGrammar
from transom_router.formats.cursor import Cursor, Emit, Reading, discard
from transom_router.formats.format import Sample
from transom_router.formats.headed import HeadedFormat
from transom_router.formats.header_parser import MESSAGE, ROLE, START, HeaderParser, Route
from transom_router.formats.json_grammar import Spacing
from transom_router.formats.lark import Rules, literal
from transom_router.formats.mended_json import Mender, quote
from transom_router.formats.results import with_results
from transom_router.formats.schema_branches import keyword
from transom_router.request.answer_format import WHITESPACE
from transom_router.request.base import Json
from transom_router.request.tools import InputGrammar

_CHANNEL, _CONSTRAIN, _END = "<|channel|>", "<|constrain|>", "<|end|>"
_CHANNELS = re.compile(r"(?:\0|^)\s*(analysis|commentary|final)")
# An object up to its first colon, unlike a shell's `{ ls; }`.
_OBJECT_HEAD = re.compile(r"""\s*(```\w*\s*)?\{\s*(?:"(?:[^"\\]|\\.)*"?|'[^']*'?|[\w-]*|\}+)\s*""")
_MOST_HEAD_CHARACTERS = 300


class _Parser(HeaderParser):
    end, stops = _END, ("<|return|>", "<|call|>")
    openers, others = (_CHANNEL,), (_CONSTRAIN,)
    words = ("analysis", "commentary", "final", "json")
    namespace = "functions."

    def _route(self, header: str) -> Route:
        channel, recipient = ["", *_CHANNELS.findall(header)][-1], self._recipient(header)
        if channel == "final" and recipient not in self._syntax.tools:
            return Route("text")
        return Route("reasoning" if channel == "analysis" else "text", recipient)

    def _read_calls(self, body: Cursor, recipient: str, say: Emit) -> Reading[None]:
        """A message to no tool, as to the built-in `python`, is a call only if it is JSON."""
        signature, said = self._syntax.tools.get(recipient), list[str]()
        if signature is None and not (yield from body.take_spaced("{")):
            return
        self._emit("call", recipient)
        names = [name for variant in signature.variants for name in variant.parameters] if signature else []
        # A tool with one parameter, as a custom tool is, may be sent its bare text.
        is_bare = len(names) == 1 and not (yield from _sees_object(body, names[0]))
        if signature is None or (yield from body.until(() if is_bare else ("{",), said.append)):
            yield from Mender(body, (), str).object(lambda text: self._emit("arguments", text))
        else:
            yield from body.has_stopped()
            key, text = names[0] if len(names) == 1 else "arguments", "".join(said)
            self._emit("arguments", f"{{{quote(key)}: {quote(text)}}}" if text.strip() else "{}")
        self.in_call = False
        yield from body.until((), discard)


def _sees_object(body: Cursor, key: str) -> Reading[bool]:
    """One in a fence must begin with the key, since a bare text may be Markdown."""
    head = _OBJECT_HEAD.fullmatch((yield from body.peek(_MOST_HEAD_CHARACTERS, (":",))))
    return bool(head and (not head[1] or quote(key) in head[0]))


def _kind(rules: Rules) -> str:
    return f'(" json" | " code" | " "? {rules.marker(_CONSTRAIN)} "json")?'


class _CallGrammar(CallGrammar):
    spacing = Spacing.flexible(WHITESPACE)  # the model writes JSON otherwise than its template does
    channels = '"commentary"'

    def rule(self, custom: InputGrammar | None) -> str:
        rules, to = self._rules, literal(f" to=functions.{self._function.name}")
        channel = f"{rules.marker(_CHANNEL)} ({self.channels})"
        header = f"({channel} {to} | {to} {channel}) {_kind(rules)} {rules.marker(MESSAGE)}"
        return rules.rule(f"{header} {self._arguments(custom)}")


class _ThinkingCallGrammar(_CallGrammar):
    """Where reasoning is forbidden, this would turn each attempt at it into a call."""

    channels = '"commentary" | "analysis"'


class Harmony(HeadedFormat):
    spellings = (START, MESSAGE, _CHANNEL, _CONSTRAIN, _END, *_Parser.stops)
    stops, never_stops = (*_Parser.stops, "<|endoftext|>"), (_END,)
    how_to_call = "To call it, send its arguments as JSON to functions.NAME in the commentary channel."
    call_grammar, thinking_call_grammar, reader = _CallGrammar, _ThinkingCallGrammar, _Parser
    thought, preamble, final = (_CHANNEL, "analysis"), (_CHANNEL, "commentary"), (_CHANNEL, "final")
    effort_name = "reasoning_effort"
    nearest_efforts = MappingProxyType({"none": "low", "minimal": "low", "xhigh": "high", "max": "high"})

    @classmethod
    def fits(cls, sample: Sample) -> bool:
        return _CHANNEL in sample.source and MESSAGE in sample.source

    def _json_kind(self, rules: Rules) -> str:
        return _kind(rules)

    def fit_function(self, function: Json) -> Json:
        """The template joins the description and some defaults to its text, so those must be text."""
        if properties := keyword(function.get("parameters", {}), "properties", dict):
            shown = {name: _with_text_default(each) for name, each in properties.items()}
            function = function | {"parameters": function["parameters"] | {"properties": shown}}
        return function | {"description": function.get("description", "")}

    def fit_messages(self, messages: list[Json]) -> list[Json]:
        """The template shows one call of a message, and takes a result to be the last call's."""
        fitted: list[Json] = []
        for given, answered in with_results(messages):
            message = {name: value for name, value in given.items() if name != "thinking"}
            if thought := message.get("reasoning_content"):
                message["thinking"] = thought
                if answered and (text := message["content"]) and isinstance(text, str):  # it refuses both
                    between = "".join((_END, START, ROLE, *self.preamble, MESSAGE))
                    message |= {"thinking": thought + between + text, "content": ""}
            for call, result in answered:
                fitted += [message | {"tool_calls": [call]}, *filter(None, [result])]
                message = {"role": "assistant", "content": ""}
            fitted += [] if answered else [message]
        return fitted


def _with_text_default(schema: Any) -> Any:
    if isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf")):
        default = schema.get("default", "")
        return schema if isinstance(default, str) else schema | {"default": json.dumps(default)}
    return schema
