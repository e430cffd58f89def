"""Reads JSON as models write it, and streams valid JSON. Libraries that repair JSON need all of it first."""

import json
import re
from collections.abc import Callable

from transom_router.formats.cursor import Cursor, Emit, Reading, discard

# Templates show values in Python's spelling.
WORDS: dict[str, bool | None] = {
    "True": True,
    "true": True,
    "False": False,
    "false": False,
    "None": None,
    "null": None,
}
QUOTES = ('"', "'")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_CODES = re.compile(r"(?i)ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|u[\da-f]{4}", re.ASCII)
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*+\\?{0}|'(?:[^'\\]|\\.)*+\\?{1})"""
_OPEN_KEY = re.compile(rf"[\s,]*{_QUOTED.format('', '')}?", re.DOTALL)
_WHOLE_KEY = re.compile(rf"[\s,]*(?:{_QUOTED.format(*QUOTES)}|[\w-]+)\s*", re.DOTALL)
_MOST_DEPTH, _PROBED_CHARACTERS = 100, 256


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Mender:
    """It reads Python's literals, bare words, stray or missing commas, unescaped characters and missing
    closers. Valid JSON keeps its meaning, except that a key counts only the first time."""

    def __init__(self, cursor: Cursor, stops: tuple[str, ...], spell: Callable[[str], str]) -> None:
        """Outside a string, any of `stops` ends all that is open, and is left unread."""
        self._cursor, self._stops, self._spell = cursor, stops, spell
        self._open = list[str]()  # the closers that are due

    def value(self, emit: Emit) -> Reading[None]:
        cursor = self._cursor
        yield from cursor.spaces()
        opener = yield from cursor.take(*QUOTES, *(_CLOSERS if len(self._open) < _MOST_DEPTH else ()))
        if opener == "{":
            yield from self.object(emit)
        elif opener in QUOTES:
            emit('"')
            yield from self.string(opener, lambda text: emit(quote(text)[1:-1]))
            emit('"')
        elif opener:
            emit("[")
            self._open.append(_CLOSERS[opener])
            separator = ""
            while (yield from self._has_more()):
                emit(separator)
                separator = ", "
                yield from self.value(emit)
            emit("]")
        else:
            word = (yield from self._word()) or "null"
            emit(
                json.dumps(WORDS[word]) if word in WORDS else word if _NUMBER.fullmatch(word) else quote(word)
            )

    def object(self, emit: Emit, closer: str = "}") -> Reading[None]:
        """From just after its brace."""
        keys = set[str]()

        def member(key: str) -> Reading[None]:
            if key in keys:
                return self.value(discard)
            emit(f"{', ' if keys else ''}{quote(key)}: ")
            keys.add(key)
            return self.value(emit)

        emit("{")
        yield from self.members(member, closer)
        emit("}")

    def members(self, read_value: Callable[[str], Reading[None]], closer: str = "}") -> Reading[None]:
        cursor = self._cursor
        self._open.append(closer)
        while (yield from self._has_more()):
            key = list[str]()
            yield from self._key(key.append)
            yield from cursor.spaces()
            if (yield from cursor.take(":", "=")):
                yield from read_value("".join(key))

    def _key(self, emit: Emit) -> Reading[None]:
        if opener := (yield from self._cursor.take(*QUOTES)):
            yield from self.string(opener, emit, ":")
        else:
            emit((yield from self._word(":", "=")))

    def string(self, opener: str, emit: Emit, *followers: str) -> Reading[None]:
        """From just after its quote. `emit` gets the text that it stands for."""
        cursor, tags, bare_quotes = self._cursor, (opener, "\\", *self._stops), 0
        while (yield from cursor.before(tags, lambda text: emit(self._spell(text)))):
            start = cursor.mark()
            if (yield from cursor.take("\\")):
                emit((yield from self._escaped()))
                continue
            if (yield from cursor.take(opener)):
                after = cursor.mark()
                is_end = yield from self._can_end_string(followers, is_paired=not bare_quotes % 2)
                cursor.rewind(after)
                if is_end:
                    return
                bare_quotes += opener == '"'
            else:
                while (yield from cursor.take(*self._stops)):
                    yield from cursor.spaces()
                if (yield from cursor.has_stopped()):
                    return  # the tags closed the call, and the string was left open
            emit(self._spell(cursor.since(start)))
        yield from cursor.has_stopped()

    def _can_end_string(self, followers: tuple[str, ...], *, is_paired: bool) -> Reading[bool]:
        """Whether JSON can go on as the text does. If not, a quote was left unescaped, as in `d["k"]`."""
        cursor, still_open = self._cursor, list(self._open)
        is_spaced = bool((yield from cursor.spaces()))
        if is_paired and (yield from cursor.sees(*followers)):
            return True
        while closer := (yield from cursor.take(*set(still_open))):
            while still_open.pop() != closer:
                pass
            is_spaced = bool((yield from cursor.spaces()))
        if (yield from cursor.sees(*self._stops)) or (yield from cursor.has_stopped()):
            return True
        if not (is_paired and still_open):
            return is_paired
        if not ((yield from cursor.take(",")) or (is_spaced and (yield from cursor.sees(*QUOTES)))):
            return False
        if still_open[-1] != "}":
            return True
        key = yield from cursor.peek(_PROBED_CHARACTERS, (":", "}", *self._stops))
        following = (yield from cursor.peek(len(key) + 1))[len(key) :]
        may_be_whole = following in ("", ":") or len(key) == _PROBED_CHARACTERS
        return bool(_OPEN_KEY.fullmatch(key) or (may_be_whole and _WHOLE_KEY.fullmatch(key)))

    def _escaped(self) -> Reading[str]:
        """A backslash that starts no escape stands for itself, as in a path or a pattern."""
        cursor = self._cursor
        if letter := (yield from cursor.take(*_ESCAPES)):
            return _ESCAPES[letter]
        if (yield from cursor.sees("u")) and (code := _CODES.match((yield from cursor.peek(11, QUOTES)))):
            text: str = json.loads('"\\' + cursor.skip(code.end()) + '"')
            return "\ufffd" if "\ud800" <= text <= "\udfff" else text
        return "\\"

    def _word(self, *followers: str) -> Reading[str]:
        word, closers = list[str](), ("}", "]", ")") if ")" in self._open else ("}", "]")
        yield from self._cursor.before((",", "\n", *closers, *followers, *self._stops), word.append)
        yield from self._cursor.has_stopped()
        return self._spell("".join(word)).strip()

    def _has_more(self) -> Reading[bool]:
        """Whether another item follows. If not, the innermost list or object is closed."""
        cursor = self._cursor
        while True:
            yield from cursor.spaces()
            if (yield from cursor.take(self._open[-1])):
                break
            if (yield from cursor.sees(*set(self._open), *self._stops)) or (yield from cursor.has_stopped()):
                break
            if not (yield from cursor.take(",", "}", "]")):
                return True
        self._open.pop()
        return False
