"""The rules for JSON that meets a schema.

llguidance's compiler fixes the order of properties, and knows no sets, key schemas or lookaheads. So the
parts of a schema that need those are written here, and it gets the rest.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from transom_router.formats.enforceable import NOTHING, for_llguidance
from transom_router.formats.lark import Member, Rules, literal
from transom_router.formats.patterns import looks_ahead, terminal
from transom_router.formats.schema_branches import TYPES, Flattener, keyword
from transom_router.request.base import Json

# Rules written here would not heed these.
UNHEEDED = {
    "not",
    "if",
    "allOf",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "patternProperties",
}
UNHEEDED |= {"contains", "unevaluatedItems", "unevaluatedProperties"}
_BEYOND_LLGUIDANCE = re.compile(r'"uniqueItems"|"propertyNames"|\(\?[=!]')
_POINTER = re.compile(r'"\$ref": "#(?=[/"])')
_UNESCAPED = r'/[^"\\\x00-\x1f]*/'
_MOST_DEPTH, _MOST_IN_A_SET = 24, 64


class Spacing(NamedTuple):
    options: Json  # llguidance's
    gap: str = ""  # a pattern for the white space that may stand between tokens
    space: str = ""  # after a comma and a colon

    @classmethod
    def flexible(cls, pattern: str) -> "Spacing":
        options = {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}
        return cls(options, pattern and f"{terminal(pattern, is_whole=True)}?")


AS_IN_TEMPLATES = Spacing(
    {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}, "", " "
)


def text_limits(branch: Json) -> list[str]:
    """Terminals that a string must all match."""
    least, most = (_count(branch, key, "") for key in ("minLength", "maxLength"))
    limits = [f"/(?s:.{{{least or 0},{most}}})/"] if least or most != "" else []
    limits += [terminal(pattern)] if (pattern := keyword(branch, "pattern", str)) else []
    layers = (layer for layer in keyword(branch, "allOf", list) if isinstance(layer, dict))
    return limits + [limit for layer in layers for limit in text_limits(layer)]


def is_plain_text(branch: Json) -> bool:
    """Whether `text_limits` says all of it."""
    layers = keyword(branch, "allOf", list)
    has_only_patterns = all(isinstance(layer, dict) and layer.keys() == {"pattern"} for layer in layers)
    return has_only_patterns and not (UNHEEDED - {"allOf"}) & branch.keys()


class JsonGrammar:
    any_key: ClassVar[str] = rf'("\"" {_UNESCAPED} "\"")'

    def __init__(
        self,
        rules: Rules,
        root: Json,
        count: Callable[[int], None],
        spacing: Spacing,
        *,
        strict: bool,
        is_call: bool,
    ) -> None:
        """`root` is an enforceable schema. In a call, properties may come in any order."""
        self._rules, self._root, self._spacing = rules, root, spacing
        self._strict, self._is_call = strict, is_call
        self._flattener, self._depth = Flattener(root, count), 0
        self._known = dict[str, str]()
        self._root_needs_rules = self._needs_rules(json.dumps(root))

    def value(self, schema: Any) -> str:
        """Empty if nothing meets it."""
        if schema in (False, NOTHING):
            return ""
        if (text := json.dumps(schema)) in self._known:
            return self._known[text]
        if not (self._needs_rules(text) or (self._root_needs_rules and '"$ref"' in text)):
            return self._compiled(schema)
        if not (branches := self._flattener.branches(schema, untyped=TYPES.values())):
            return ""
        name = self._known[text] = self._rules.new_name()  # ahead of its rule, which may refer to it
        self._depth += 1
        self._rules.define(name, self.either(branches))
        self._depth -= 1
        return name

    def either(self, branches: Sequence[Json]) -> str:
        written = [self._branch(branch) if self._depth < _MOST_DEPTH else "" for branch in branches]
        rest = [branch for branch, rule in zip(branches, written, strict=True) if not rule]
        written += [self._compiled({"anyOf": rest})] if rest else []
        return self._rules.rule(" | ".join(filter(None, written)))

    def _needs_rules(self, text: str) -> bool:
        return bool(_BEYOND_LLGUIDANCE.search(text)) or (self._is_call and '"properties"' in text)

    def _compiled(self, schema: Any) -> str:
        """As a schema of its own, in which references still reach all of the root."""
        if schema is not self._root:
            schema = {"allOf": [schema]}
            if '"$ref": "#' in json.dumps(schema):
                root = {name: value for name, value in self._root.items() if name != "$id"}
                whole = json.dumps(schema | {"$defs": {"root": root}})
                schema = json.loads(_POINTER.sub(r"\g<0>/$defs/root", whole))
        options = self._spacing.options | {"lenient": not self._strict, "coerce_one_of": True}
        schema = for_llguidance(schema, strict=self._strict) | {"x-guidance": options}
        return self._rules.rule(f"%json {json.dumps(schema)}")

    def _branch(self, branch: Json) -> str:
        """Empty if it is left to llguidance."""
        kind, unheeded = branch.get("type"), UNHEEDED & branch.keys()
        if kind == "string" and is_plain_text(branch):
            layers = [branch, *keyword(branch, "allOf", list)]
            if any(looks_ahead(keyword(layer, "pattern", str)) for layer in layers):
                return self._rules.terminal(rf'"\"" ({" & ".join([_UNESCAPED, *text_limits(branch)])}) "\""')
        if (self._strict and unheeded) or unheeded & {"allOf", "patternProperties"}:  # it refuses all others
            return ""
        inside = self._object(branch) if kind == "object" else self._array(branch) if kind == "array" else ""
        if not inside:
            return ""
        opener, closer = map(literal, "{}" if kind == "object" else "[]")
        gap = self._spacing.gap
        return f"{self._rules.terminal(f'{opener} {gap}')} {inside} {self._rules.terminal(f'{gap} {closer}')}"

    def _mark(self, sign: str) -> str:
        _, gap, space = self._spacing
        return self._rules.terminal(f"{gap} {literal(sign + space)} {gap}")

    def _key(self, name: str) -> str:
        return literal(json.dumps(name, ensure_ascii=False))

    def _keys(self, branches: Sequence[Json]) -> str:
        return self.either(branches)

    def _constant(self, branch: Json) -> str:
        return self._compiled(branch)

    def _object(self, branch: Json) -> str:
        """Beside listed properties, others are offered only if the schema asks for them."""
        rules, colon, comma = self._rules, self._mark(":"), self._mark(",")
        listed, keys = dict(keyword(branch, "properties", dict)), branch.get("propertyNames", {})
        others = branch.get("additionalProperties", not listed)
        required = {name: None for name in keyword(branch, "required", list) if isinstance(name, str)}
        key_branches = self._flattener.branches({"allOf": [keys, {"type": "string"}]})
        names = [each["const"] for each in key_branches if isinstance(each.get("const"), str)]
        listed |= {
            name: branch.get("additionalProperties", {}) for name in [*required, *names] if name not in listed
        }
        values = {name: self.value(schema) for name, schema in listed.items()}
        other = self.value(others) if key_branches and not names and not (listed and keys) else ""
        least, most = _count(branch, "minProperties", 0), _count(branch, "maxProperties", None)
        if not listed:
            pair = other and f"{self._keys(key_branches)} {colon} {other}"
            return self._repeated(pair, least, most)
        is_screened = keys and keyword(branch, "properties", dict)
        is_counted = least > len(required) or (most is not None and (other or most < len(listed)))
        if not all(values[name] for name in required) or (self._strict and (is_counted or is_screened)):
            return ""
        quoted = {name: self._key(name) for name in listed}
        if other:
            unlisted = rules.terminal(f"{self.any_key} & ~({' | '.join(quoted.values())})")
            other = rules.rule(f"{unlisted} {colon} {other}")
        members = [
            Member(rules.rule(f"{quoted[name]} {colon} {value}"), name in required)
            for name, value in values.items()
            if value
        ]
        return (rules.in_any_order if self._is_call else rules.in_order)(members, comma, other)

    def _array(self, branch: Json) -> str:
        least, most = _count(branch, "minItems", 0), _count(branch, "maxItems", None)
        firsts, items = keyword(branch, "prefixItems", list), branch.get("items", True)
        if isinstance(items, list):  # up to draft 7
            firsts, items = items, branch.get("additionalItems", True)
        comma = self._mark(",")
        if firsts:
            values = [self.value(schema) for schema in firsts[:most]]
            if not all(values) or least > len(values):
                return ""
            more = self.value(items) if most is None or most > len(values) else ""
            tail = f"({comma} {more}){{0,{'' if most is None else most - len(values)}}}" if more else '""'
            for index, value in reversed([*enumerate(values)]):
                tail = self._rules.rule(f"({comma * bool(index)} {value} {tail}){'?' * (index >= least)}")
            return tail
        choices = self._flattener.branches(items) if branch.get("uniqueItems") else []
        is_listed = all("const" in choice for choice in choices)
        if is_listed and max(least, 1) <= len(choices) <= _MOST_IN_A_SET and most != 0:
            members = [Member(rule, False) for rule in dict.fromkeys(map(self._constant, choices))]
            return self._rules.in_any_order(members, comma, "", least, most or len(members))
        return self._repeated(self.value(items), least, most)

    def _repeated(self, item: str, least: int, most: int | None) -> str:
        if not item or (most is not None and most < max(least, 1)):
            return "" if least else '""'
        again = f"({self._mark(',')} {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        return f"({item} {'' if most == 1 else again}){'' if least else '?'}"


def _count(branch: Json, name: str, default: Any) -> Any:
    return value if type(value := branch.get(name)) is int else default
