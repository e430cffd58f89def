"""Reads a call in an XML form. Nothing in a value is escaped, so the work is to tell where it ends."""

from collections.abc import Callable
from typing import NamedTuple

from pydantic_core import from_json

from transom_router.formats.calls import CallReader, Syntax
from transom_router.formats.cursor import Cursor, Emit, Reading, discard
from transom_router.formats.json_schema import Parameter, Signature
from transom_router.formats.mended_json import quote
from transom_router.formats.pieces import Kind

_PROBED_CHARACTERS = 256  # of a value that may be text or JSON, before it is streamed as one of them
_MOST_REREADS = 8  # of the rest of the output, which keeps parsing linear


class XmlTags(NamedTuple):
    """A dialect, by default MiMo's. The first of each tag's spellings is the right one."""

    functions: tuple[str, ...] = ("<function=", "<function name=")
    function_end: str = "</function>"
    parameters: tuple[str, ...] = ("<parameter=", "<parameter name=")
    parameter_end: str = "</parameter>"
    quote: str = ""  # around a name
    pad: str = ""  # a character on each side of a value, which is no part of it

    @property
    def function(self) -> str:
        return self.functions[0]

    @property
    def parameter(self) -> str:
        return self.parameters[0]

    @property
    def example(self) -> str:
        value = f"{self.named(self.parameter, 'KEY')}{self.pad}VALUE{self.pad}{self.parameter_end}"
        return f"\n{self.named(self.function, 'NAME')}\n{value}\n{self.function_end}\n"

    def named(self, tag: str, name: str) -> str:
        return f"{tag}{self.quote}{name}{self.quote}>"


class XmlCall(CallReader):
    def __init__(
        self, cursor: Cursor, syntax: Syntax, emit: Callable[[Kind, str], None], tags: XmlTags
    ) -> None:
        super().__init__(cursor, syntax, emit)
        self._tags, self._closer = tags, tags.parameter_end

    def read(self, *, is_bare: bool = False) -> Reading[None]:
        """From just after its first tag's `=`. A bare call lacks the opening marker, and may be prose."""
        cursor, syntax = self._cursor, self._syntax
        written, is_closed = yield from self._read_name()
        is_known = (name := self._tool_named(written)) in syntax.tools
        if not (is_known and name not in syntax.held if is_bare else is_known or (name and is_closed)):
            return
        self._has_lines = "\n" in (yield from cursor.spaces()) or not is_closed
        self._ends = (self._tags.function_end, self._markers.call_end)
        tag = yield from cursor.sees("{", *self._tags.parameters, *self._ends)
        if not tag and (is_bare or (yield from cursor.peek(1))):
            return
        self._begin(name)
        self._signature, self._texts = syntax.tools.get(name, Signature()), dict[str, str]()
        if tag == "{":
            yield from self._mender(self._closer, self._tags.function_end).value(self._arguments)
        else:
            yield from self._read_parameters()
        self.is_whole = True
        for closer in (self._closer, self._tags.function_end):
            yield from cursor.take_spaced(closer)

    def _read_name(self) -> Reading[tuple[str, bool]]:
        name = list[str]()
        yield from self._cursor.before((">", "\n", "<", self._markers.call_end), name.append)
        end = yield from self._cursor.take(">", "\n")
        return self._markers.spell("".join(name)).strip().strip("\"'"), end == ">"

    def _read_parameters(self) -> Reading[None]:
        """From a value whose type depends on later ones, all wait for the call's end: in another order,
        the call would miss the cache when it is sent back."""
        cursor, texts, late = self._cursor, self._texts, dict[str, str]()
        self._arguments("{")
        while opener := (yield from cursor.take_spaced(*self._tags.parameters)):
            self._openers = (self._tags.parameter, opener)  # XML files are full of the other spelling
            name, _ = yield from self._read_name()
            yield from cursor.has_stopped()
            parameter, key = self._signature.parameter(name), f"{', ' if texts else ''}{quote(name)}: "
            if name in texts or not name:  # the first has been sent, and some clients refuse a second
                yield from self._read_value(name, parameter, discard)
                continue
            if late or self._signature.depends_on_others(name):
                late[name] = key
            emit = discard if late else self._arguments
            emit(key)
            texts[name] = ""
            texts[name] = yield from self._read_value(name, parameter, emit)
            self._signature = self._signature.given(name, texts[name])
        start = cursor.mark()
        yield from cursor.spaces()
        yield from cursor.has_stopped()
        cursor.rewind(start)
        for name, parameter in self._signature.settle(texts).items() if late else ():
            if name in late:
                self._arguments(late[name] + parameter.to_json(texts[name]))
        self._arguments("}")

    def _read_value(self, name: str, parameter: Parameter, emit: Emit) -> Reading[str]:
        cursor, pad = self._cursor, self._tags.pad
        yield from cursor.take(*pad)
        start = cursor.mark()
        if (yield from self._is_json(parameter)):
            stops = (self._closer, *self._openers, self._tags.function_end)
            yield from self._mender(*stops).value(emit)
            text = self._markers.spell(cursor.since(start))
            tag = yield from cursor.before((*stops, self._markers.call, self._markers.call_end), discard)
            whole = self._markers.spell(cursor.since(start)).removesuffix(
                pad if tag == self._closer else "\n"
            )
            goes_on = bool(whole[len(text) :].strip(" \t\r\n,}])"))
            if tag and (goes_on or ("string" in parameter.types and not _is_valid_json(whole))):
                # It only began as JSON, which has been sent. Of a repeated key, the last counts.
                emit(f", {quote(name)}: {quote(text := whole)}")
            yield from cursor.take(self._closer)
            return text
        read, head, sent, held = list[str](), "", 0, ""

        def add(text: str) -> None:
            nonlocal head, sent, held
            text, held = held + text, pad if (held + text).endswith(pad) else ""
            read.append(self._markers.spell(text.removesuffix(held)))
            if sent or parameter.must_be_text(head := (head + read[-1])[:_PROBED_CHARACTERS]):
                emit(quote("".join(read[sent:]))[bool(sent) : -1])
                sent = len(read)

        yield from self._read_text(add)
        emit('"' if sent else parameter.to_json("".join(read)))
        return "".join(read)

    def _is_json(self, parameter: Parameter) -> Reading[bool]:
        """Whether a list or an object comes next."""
        cursor, start, types = self._cursor, self._cursor.mark(), parameter.types
        openers = [opener for kind, opener in (("array", "["), ("object", "{")) if kind in types]
        if "string" not in types:
            openers = ["[", "{", "("] if "array" in types else ["[", "{"]
        if not (openers and (yield from cursor.take_spaced(*openers))):
            return False
        cursor.rewind(start)
        if "string" not in types:
            return True
        ends = (f"{self._closer}\n", f"{self._closer}<", *self._openers, *self._ends)
        head = (yield from cursor.peek(_PROBED_CHARACTERS, ends)).removesuffix(self._closer)
        return _is_valid_json(self._markers.spell(head), may_go_on=len(head) == _PROBED_CHARACTERS)

    def _read_text(self, add: Emit) -> Reading[None]:
        """Up to the tag that follows the value. Its own closing tag is read too."""
        cursor, is_quoting = self._cursor, False
        tags: tuple[str, ...] = (self._closer,)
        if not (is_held := self.name in self._syntax.held):
            others = (*self._openers, *self._ends)
            tags += (self._tags.function, *others, *(f"\n{tag}" for tag in others))
        while tag := (yield from cursor.before(tags, add)):
            start = cursor.mark()
            yield from cursor.take(self._closer, "\n")
            after = cursor.mark()
            is_end, is_plain = yield from self._weigh(tag)
            cursor.rewind(after)
            if is_end and (is_held or (is_plain and not is_quoting) or not (yield from self._goes_on(tag))):
                return
            if not is_end:
                cursor.rewind(start)
                cursor.skip(len(tag))
            is_quoting = not is_end and (is_quoting or tag.lstrip() in (self._tags.function, *self._openers))
            add(cursor.since(start))
        yield from cursor.has_stopped()

    def _weigh(self, tag: str) -> Reading[tuple[bool, bool]]:
        """Whether what comes next can follow a value, and whether it is just what the format asks for."""
        cursor, markers, is_closed = self._cursor, self._markers, tag == self._closer
        if (yield from cursor.take_spaced(*self._openers)):
            if is_closed:
                return True, True
            name, _ = yield from self._read_name()
            is_due = name not in self._texts and self._signature.takes(name)
            is_due = is_due and (tag[0] == "\n" or not self._has_lines)
            return is_due and not (yield from self._comes_again(name)), False
        ends_function = bool((yield from cursor.take_spaced(self._tags.function_end)))
        if (yield from cursor.take_spaced(markers.call_end)):
            return True, is_closed
        yield from cursor.spaces()
        if not (yield from cursor.peek(1)):
            return True, is_closed
        is_next = ends_function and bool((yield from cursor.sees(markers.call, *self._tags.functions)))
        return is_next or (is_closed and ends_function), False

    def _comes_again(self, name: str) -> Reading[bool]:
        """Whether the call has this parameter later, where it plainly is one."""
        cursor, opener = self._cursor, self._tags.named(self._tags.parameter, name)
        again = tuple(f"{self._closer}{gap}{opener}" for gap in ("\n", ""))
        ends = (self._markers.call, *(f"{self._closer}{gap}{self._tags.function_end}" for gap in ("\n", "")))
        return (yield from cursor.before((*again, *ends), discard)) in again

    def _goes_on(self, end: str) -> Reading[bool]:
        """A doubtful end is part of the value if a closing tag that nothing opened comes later. Then all up
        to that tag is read. Tags count only where a call could have them, since values quote them too."""
        cursor, start, is_unclosed = self._cursor, self._cursor.mark(), end.lstrip() in self._openers
        if cursor.rereads >= _MOST_REREADS:
            return False
        depth = int(bool((yield from cursor.take_spaced(*self._tags.parameters))))
        while tag := (yield from cursor.before((self._closer, *self._tags.functions), discard)):
            before = cursor.mark()
            cursor.skip(len(tag))
            if tag != self._closer:
                yield from self._read_name()
            elif (is_unclosed or (yield from self._can_end_value())) and (depth := depth - 1) < 0:
                cursor.rewind(before)
                return True
            depth += bool((yield from cursor.take_spaced(*self._tags.parameters)))
        yield from cursor.has_stopped()
        cursor.rewind(start)
        cursor.rereads += 1
        return False

    def _can_end_value(self) -> Reading[bool]:
        cursor, start = self._cursor, self._cursor.mark()
        yield from cursor.spaces()
        can = (yield from cursor.sees(*self._openers, *self._ends)) or not (yield from cursor.peek(1))
        cursor.rewind(start)
        return bool(can)


def _is_valid_json(text: str, *, may_go_on: bool = False) -> bool:
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError as error:
        return may_go_on and str(error).startswith("EOF while parsing")
    return True
