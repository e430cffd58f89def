"""What a tool's JSON schema says of each parameter, for calls whose values are written without quotes."""

import json
import math
import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import SchemaError, SchemaValidator, core_schema, from_json

from transom_router.bodies.base import Json
from transom_router.errors import ApiError
from transom_router.schema_branches import TYPES, Flattener, keyword, type_of

# Templates show values in Python's spelling.
WORDS: dict[str, bool | None] = {
    "True": True,
    "true": True,
    "False": False,
    "false": False,
    "None": None,
    "null": None,
}
_MOST_KEYWORDS = 500_000  # for a request, since references and combinations multiply them
_MOST_VARIANTS = 1024
_MOST_PATTERN_CHARACTERS = 2000  # for a request, with repeats written out


class Parameter:
    def __init__(self, branches: Sequence[Json]) -> None:
        self.branches = branches
        self.types = {type_of(branch) for branch in branches} or {"string"}
        self.is_mostly_text = "string" in self.types and self.types <= {"string", "null", "boolean"}
        self.is_listed = bool(branches) and all("const" in branch for branch in branches)
        self._values = ChainMap({repr(branch["const"]): None for branch in branches if "const" in branch})

    @classmethod
    def any_of(cls, parameters: Sequence["Parameter"]) -> "Parameter":
        """For reading values only. It is made while an answer streams, so it copies no enum."""
        union = cls([{"type": kind} for kind in {kind for each in parameters for kind in each.types}])
        union._values.maps += [each._values for each in parameters]
        return union

    def must_be_text(self, beginning: str) -> bool:
        return self.types == {"string"} or not any(word.startswith(beginning.strip()) for word in WORDS)

    def to_json(self, text: str) -> str:
        """Text that cannot be read as a type which the schema allows stays a string."""
        bare = json.dumps(WORDS[text.strip()]) if text.strip() in WORDS else text.strip()
        if repr(text) not in self._values:
            with suppress(ValueError):
                value = from_json(bare, allow_inf_nan=False)
                if (self._has_type_of(value) and not isinstance(value, str)) or "string" not in self.types:
                    return bare
        return json.dumps(text, ensure_ascii=False)

    def allows(self, text: str) -> bool:
        """By its type or its listed values alone."""
        value = json.loads(self.to_json(text))
        return repr(value) in self._values if self.is_listed else self._has_type_of(value)

    def _has_type_of(self, value: object) -> bool:
        kind = TYPES[type(value)]
        return kind in self.types or (kind == "integer" and "number" in self.types)


class Variant(NamedTuple):
    """One of the sets of arguments that a tool takes."""

    parameters: Mapping[str, Parameter]
    patterns: Sequence[tuple[Callable[[str], bool], Parameter]]
    others: Parameter | None
    required: set[str]
    is_closed: bool

    def find(self, name: str) -> Parameter | None:
        if name in self.parameters:
            return self.parameters[name]
        matching = [parameter for matches, parameter in self.patterns if matches(name)]
        return Parameter.any_of(matching) if matching else self.others

    def fit(self, texts: Mapping[str, str]) -> tuple[int, int]:
        """Greater is better: the fewest faults, and then the most listed values, which name a variant."""
        faults, listed = len(self.required - texts.keys()), 0
        for name, text in texts.items():
            parameter = self.find(name)
            faults += not parameter.allows(text) if parameter else self.is_closed
            listed += bool(parameter and parameter.is_listed)
        return -faults, listed


class Signature(NamedTuple):
    branches: Sequence[Json] = ()  # of the whole schema
    variants: Sequence[Variant] = ()

    def parameter(self, name: str) -> Parameter:
        return Parameter.any_of(self._found(name))

    def depends_on_others(self, name: str) -> bool:
        """Whether it is text in one variant, and may be something else in another."""
        types = {frozenset(parameter.types) for parameter in self._found(name)}
        return len(types) > 1 and any("string" in each for each in types)

    def narrowed(self, texts: Mapping[str, str]) -> "Signature":
        """To the variants that a whole call fits best."""
        by_fit = defaultdict(list)
        for variant in self.variants:
            by_fit[variant.fit(texts)].append(variant)
        return self._replace(variants=by_fit[max(by_fit)])

    def _found(self, name: str) -> list[Parameter]:
        return [parameter for variant in self.variants if (parameter := variant.find(name))]


class SchemaReader:
    """One for each request."""

    def __init__(self) -> None:
        self._keywords = self._pattern_characters = 0
        self._matchers: dict[str, Callable[[str], bool]] = {}

    def signature(self, schema: Json) -> Signature:
        flattener, known = Flattener(schema, self._count), dict[int, Parameter]()

        def read(value: Any) -> Parameter:
            if id(value) not in known:  # variants share most of their parameters
                known[id(value)] = Parameter(flattener.branches(value))
            self._count(1 + len(known[id(value)].branches))
            return known[id(value)]

        def variant(branch: Json) -> Variant:
            others = branch.get("additionalProperties", branch.get("unevaluatedProperties"))
            self._count(len(required := keyword(branch, "required", list)))
            return Variant(
                {name: read(value) for name, value in keyword(branch, "properties", dict).items()},
                [(self._matcher(p), read(v)) for p, v in keyword(branch, "patternProperties", dict).items()],
                read(others) if isinstance(others, dict) else None,
                {name for name in required if isinstance(name, str)},
                is_closed=others is False,
            )

        branches = flattener.branches(schema)
        if len(objects := [branch for branch in branches if type_of(branch) == "object"]) > _MOST_VARIANTS:
            message = f"tools: a tool's parameters may have at most {_MOST_VARIANTS} alternatives"
            raise ApiError(400, message, param="tools")
        return Signature(branches, [variant(branch) for branch in objects])

    def _matcher(self, pattern: str) -> Callable[[str], bool]:
        """Rust's engine cannot be made to backtrack. A pattern that is beyond it may match any name."""
        if pattern not in self._matchers:
            self._matchers[pattern] = lambda name: True
            repeats = re.findall(r"(\d{1,9})\s*,?\s*\}", pattern[:_MOST_PATTERN_CHARACTERS])
            size = len(pattern) * math.prod(max(1, int(count)) for count in repeats)
            if self._pattern_characters + size <= _MOST_PATTERN_CHARACTERS:
                self._pattern_characters += size
                with suppress(SchemaError):
                    validator = SchemaValidator(core_schema.str_schema(pattern=pattern))
                    self._matchers[pattern] = validator.isinstance_python
        return self._matchers[pattern]

    def _count(self, keywords: int) -> None:
        self._keywords += keywords
        if self._keywords > _MOST_KEYWORDS:
            message = f"tools: with references resolved, the parameters have over {_MOST_KEYWORDS} keywords"
            raise ApiError(400, message, param="tools")
