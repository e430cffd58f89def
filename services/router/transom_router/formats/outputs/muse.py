"""Muse Glimmer's format. A message is to `self`, to `user` or to a tool.

 to=self<|message|>...<|eom|><|start|>assistant to=NAME<|message|><atem:function_calls>
<atem:invoke name="NAME">
<atem:parameter name="KEY">VALUE</atem:parameter>
</atem:invoke>
</atem:function_calls><|eot|>
"""

from types import MappingProxyType

from transom_router.formats.cursor import Cursor, Emit, Reading, discard
from transom_router.formats.format import Sample
from transom_router.formats.headed import HeadedFormat
from transom_router.formats.header_parser import MESSAGE, START, HeaderParser, Route
from transom_router.formats.lark import literal
from transom_router.formats.mended_json import Mender
from transom_router.formats.pieces import Brackets
from transom_router.formats.results import with_named_results
from transom_router.formats.xml_calls import XmlCall, XmlTags
from transom_router.formats.xml_grammar import XmlCallGrammar
from transom_router.request.base import Json
from transom_router.request.tools import InputGrammar

_CALLS, _CALLS_END = "<atem:function_calls>", "</atem:function_calls>"
_TAGS = XmlTags(
    ("<atem:invoke name=",), "</atem:invoke>", ("<atem:parameter name=",), "</atem:parameter>", '"'
)


class _Parser(HeaderParser):
    end, stops = "<|eom|>", ("<|eot|>",)

    def _route(self, header: str) -> Route:
        """Calls that are sent to the user count too, unless a grammar has made that text the answer."""
        recipient = self._recipient(header) or "user"
        is_said = recipient == "self" or (recipient == "user" and self._syntax.is_forced)
        may_call = recipient in self._syntax.tools or not is_said
        return Route("reasoning" if recipient == "self" else "text", recipient if may_call else "")

    def _read_calls(self, body: Cursor, recipient: str, say: Emit) -> Reading[None]:
        markers, calls, start = self._syntax.markers, self.calls, body.mark()
        is_to_tool = recipient in self._syntax.tools.keys() - {"self", "user"}
        if is_to_tool and (yield from body.take_spaced("{")):
            self._emit("call", recipient)
            yield from Mender(body, (), markers.spell).object(lambda text: self._emit("arguments", text))
            self.in_call = False
            yield from body.until((), discard)
        elif is_to_tool and (yield from body.before((markers.call, *_TAGS.functions), discard)):
            say(body.since(start).strip())
        else:
            body.rewind(start)
        while not self.is_done:
            start = body.mark()
            yield from body.take_spaced(markers.call)
            call = XmlCall(body, self._syntax, self._emit, _TAGS)
            if (yield from body.take_spaced(*_TAGS.functions)):
                yield from call.read()
            if not call.name:
                body.rewind(start)
                break
            self.in_call = False
            yield from body.take_spaced(markers.call_end)
        if self.calls > calls:
            yield from body.spaces()


class _CallGrammar(XmlCallGrammar):
    tags = _TAGS

    def rule(self, custom: InputGrammar | None) -> str:
        rules, to = self._rules, literal(f" to={self._function.name}")
        return rules.rule(f"{to} {rules.marker(MESSAGE)} {rules.marker(_CALLS)} {super().rule(custom)}")


class Muse(HeadedFormat):
    spellings = (START, MESSAGE, _Parser.end, *_Parser.stops, _CALLS, _CALLS_END)
    brackets = Brackets(call=_CALLS, call_end=_CALLS_END)
    stops, never_stops = (*_Parser.stops, "<|end_of_text|>"), (_Parser.end,)
    how_to_call = f"To call it, send it this message: {_CALLS}{_TAGS.example}{_CALLS_END}"
    call_grammar, reader = _CallGrammar, _Parser
    thought, preamble, final = (" to=self",), (" to=user",), (" to=user",)
    effort_name = "reasoning_strength"
    nearest_efforts = MappingProxyType({"none": "low", "minimal": "low", "max": "xhigh"})

    @classmethod
    def fits(cls, sample: Sample) -> bool:
        return _TAGS.function in sample.source

    def fit_function(self, function: Json) -> Json:
        parameters = function.get("parameters", {"type": "object", "properties": {}})
        return function | {"description": function.get("description", ""), "parameters": parameters}

    def fit_messages(self, messages: list[Json]) -> list[Json]:
        return with_named_results(messages)
