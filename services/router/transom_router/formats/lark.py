"""Writes the rules of a grammar in llguidance's Lark."""

import json
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from transom_router.errors import ApiError
from transom_router.formats.pieces import Markers

ANY, TEXT = "/(?s:.*)/", "/(?s:.+)/"  # neither takes a token that is special
_MOST_CHARACTERS = 4 << 20
_BITS = 64  # of a parametric rule's argument


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


class Member(NamedTuple):
    rule: str
    is_required: bool


class Rules:
    def __init__(self, markers: Markers) -> None:
        self.markers, self._ids, self._numbers = markers, markers.ids, count()
        self._names, self._lines, self._size = dict[object, str](), list[str](), 0

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, head: str, body: str) -> None:
        self._size += len(head) + len(body)
        if self._size > _MOST_CHARACTERS:
            raise ApiError(400, f"the grammar would have over {_MOST_CHARACTERS >> 20} MiB")
        self._lines.append(f"{head}: {body}")

    def rule(self, body: str, option: str = "") -> str:
        return self._named(body, option, str.lower)

    def terminal(self, body: str) -> str:
        """One lexeme, which may use `&` and `~`."""
        return self._named(body, "", str.upper)

    def _named(self, body: str, option: str, case: Callable[[str], str]) -> str:
        if (key := (body, option, case)) not in self._names:
            self._names[key] = case(self.new_name())
            self.define(self._names[key] + option, body)
        return self._names[key]

    def nested(self, grammar: str) -> str:
        """A whole grammar, with names of its own."""
        return self.rule(f"%lark {{\n{grammar}\n}}")

    def marker(self, marker: str) -> str:
        return f"<[{self._ids[marker]}]>" if marker in self._ids else literal(marker)

    def through(self, tag: str) -> str:
        """Any text, up to and with the tag."""
        if tag in self._ids:
            return f"{TEXT}? {self.marker(tag)}"
        return self.rule(f"{ANY} {literal(tag)}", "[lazy]")

    def in_order(self, members: Sequence[Member], separator: str, other: str = "") -> str:
        """`other` may come any number of times, after them."""
        tail = f"({separator} {other})*" if other else '""'
        whole = f"({other} {tail})?" if other else tail
        for rule, is_required in reversed(members):
            whole = self.rule(f"{rule} {tail}" + ("" if is_required else f" | {whole}"))
            tail = self.rule(f"({separator} {rule}){'' if is_required else '?'} {tail}")
        return whole

    def in_any_order(
        self, members: Sequence[Member], separator: str, other: str = "", least: int = 0, most: int = _BITS
    ) -> str:
        """Each member has a bit that says whether it came. Optional ones for which none is left may repeat.

        `other` may repeat once the required ones have come. `least` and `most` are for optional members."""
        members = sorted(members, key=lambda member: not member.is_required)
        required = sum(member.is_required for member in members)
        if not members or required > _BITS:
            return self.in_order(members, separator, other)
        counted, uncounted = members[:_BITS], members[_BITS:]
        item, rest = self.new_name(), self.new_name()
        is_whole = f"is_ones([0:{required}])" if required else f"bit_count_ge(_, {least})"
        has_room = "true" if uncounted or other else f"bit_count_lt(_, {min(most, len(counted))})"
        ways = [f"{member.rule} {rest}::set_bit({n}) %if bit_clear({n})" for n, member in enumerate(counted)]
        ways += [f"{member.rule} {rest}::_" for member in uncounted]
        ways += [f"{other} {rest}::_ %if {is_whole}"] if other else []
        self.define(f"{item}::_", " | ".join(ways))
        self.define(f"{rest}::_", f'"" %if {is_whole} | {separator} {item}::_ %if {has_room}')
        return self.rule(f"{item}::0x0" + ("" if required or least else ' | ""'))
