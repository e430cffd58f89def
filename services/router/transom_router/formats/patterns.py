"""Turns a regular expression into a terminal of a grammar. llguidance's own expressions cannot look ahead,
as Pydantic's decimals and Zod's emails do, but its terminals can be intersected and negated."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from llguidance import regex_to_lark

from transom_router.formats.lark import ANY

MOST_PATTERN_CHARACTERS = 2000  # a long pattern compiles quickly, and then slows every step
_MOST_TERMINAL_CHARACTERS, _MOST_GROUPS_DEEP = 32_000, 40
_TOKEN = re.compile(
    r"\\[pPxu]\{[^}]*\}|\\.|\{\d+,?\d*\}|\{,\d+\}"
    r"|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|\((?:\?(?:<?[=!]|P?<\w+>|[a-z-]*:))?|.",
    re.DOTALL,
)
_FLAGS = re.compile(r"\(\?[a-z]+\)")
_STARTS, _ENDS, _LOOKS = ("^", r"\A"), ("$", r"\Z", r"\z"), ("(?=", "(?!")
_BEYOND = re.compile(r"\(\?<[=!]|\\[1-9bBk]")
_LOOSE_DASH = re.compile(r"(\\[wds])-|(\\.)")  # in a class, JavaScript takes this one as itself
_NOTHING = '""'


class PatternError(ValueError):
    pass


class _Group(NamedTuple):
    opener: str
    ways: list[list["str | _Group"]]


def in_rust_syntax(pattern: str) -> str:
    """Python and JavaScript let more characters stand for themselves."""

    def escape(found: re.Match[str]) -> str:
        return found[2] or rf"{found[1]}\-"

    def translate(token: str) -> str:
        if token[0] == "[":
            return _LOOSE_DASH.sub(escape, token)
        return r"\{" if token == "{" else token.replace("{,", "{0,")

    return "".join(map(translate, _TOKEN.findall(pattern)))


def looks_ahead(pattern: str) -> bool:
    return any(token in _LOOKS for token in _TOKEN.findall(pattern))


def terminal(pattern: str, *, is_whole: bool = False) -> str:
    """For the texts in which the pattern is found, as in JSON Schema, or else for those that it matches."""
    if len(pattern) > MOST_PATTERN_CHARACTERS:
        raise PatternError(f"a pattern may have at most {MOST_PATTERN_CHARACTERS} characters")
    flags = found[0] if (found := _FLAGS.match(pattern)) else ""
    tokens = _TOKEN.findall(in_rust_syntax(pattern[len(flags) :]))
    if beyond := next(filter(_BEYOND.fullmatch, tokens), None):
        raise PatternError(f"{beyond} cannot be enforced in a pattern")
    if tokens.count(")") != sum(token[0] == "(" for token in tokens):
        raise PatternError("a pattern's parentheses do not pair up")
    around = _NOTHING if is_whole else ANY
    ways = _parse(iter(tokens), 0)
    return _Writer(flags, "d" if is_whole else "dw").either(ways, around, around)


def _parse(tokens: Iterator[str], depth: int) -> list[list[str | _Group]]:
    """A group without anchors and lookaheads becomes plain text again."""
    if depth > _MOST_GROUPS_DEEP:
        raise PatternError(f"a pattern may nest at most {_MOST_GROUPS_DEEP} groups")
    ways: list[list[str | _Group]] = [[]]
    for token in tokens:
        if token == ")" and depth:
            break
        if token == "|":
            ways.append([])
        elif token[0] != "(":
            ways[-1].append(token)
        else:
            inner = _parse(tokens, depth + 1)
            is_plain = token not in _LOOKS and all(_is_plain(item) for way in inner for item in way)
            text = "|".join("".join(map(str, way)) for way in inner) if is_plain else ""
            ways[-1].append(f"{token}{text})" if is_plain else _Group(token, inner))
    return ways


def _is_plain(item: str | _Group) -> bool:
    return isinstance(item, str) and item not in (*_STARTS, *_ENDS)


class _Writer(NamedTuple):
    flags: str
    in_ascii: str

    def either(self, ways: list[list[str | _Group]], before: str | None, after: str) -> str:
        """`before` is what may precede the match, or None once something has been matched."""
        written, size = list[str](), 0
        for way in ways:
            written.append(self._sequence(way, before, after))
            if (size := size + len(written[-1])) > _MOST_TERMINAL_CHARACTERS:
                raise PatternError("a pattern has too many lookaheads and anchors")
        return f"({' | '.join(written)})"

    def _sequence(self, items: list[str | _Group], before: str | None, after: str) -> str:
        """From the end, since an assertion is about all that follows it."""
        while items and items[0] in _STARTS and before:
            items, before = items[1:], _NOTHING
        first = next(
            (n for n, item in enumerate(items) if getattr(item, "opener", "") not in _LOOKS), len(items)
        )
        run = ""
        for index, item in reversed([*enumerate(items)]):
            if isinstance(item, str) and _is_plain(item):
                run = item + run
                continue
            is_optional = run.startswith("?")
            if item in _STARTS or run.startswith(("*", "+", "{")):
                raise PatternError("a pattern has an anchor or a lookahead where it cannot be enforced")
            after, run = self._then(run.lstrip("?"), after), ""
            if isinstance(item, str):
                after = f"({_NOTHING} & {after})"
            elif item.opener in _LOOKS:
                ahead = self.either(item.ways, _NOTHING if before and index < first else None, ANY)
                after = f"({'~' * (item.opener == '(?!')}{ahead} & {after})"
            elif index:
                after = self.either(item.ways + [[]] * is_optional, None, after)
            else:
                return self.either(item.ways + [[]] * is_optional, before, after)
        return f"({ANY} {self._then(run, after)})" if before == ANY else self._then(run, after)

    def _then(self, run: str, after: str) -> str:
        return f"(/{regex_to_lark(self.flags + run, self.in_ascii)}/ {after})" if run else after
