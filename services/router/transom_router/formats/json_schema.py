"""What a tool's JSON schema says of each parameter, for calls whose values are written without quotes."""

import json
import math
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from pydantic_core import SchemaError, SchemaValidator, core_schema, from_json

from transom_router.errors import ApiError
from transom_router.formats.mended_json import WORDS
from transom_router.formats.schema_branches import TYPES, Flattener, keyword, type_of
from transom_router.request.base import Json

_MAY_BE_SCALAR = re.compile(r"[-+.0-9eE]*")
_MOST_KEYWORDS = 500_000  # for a request, since references and combinations multiply them
_MOST_VARIANTS = 1024
_MOST_PATTERN_CHARACTERS = 2000  # for a request, with repeats written out
_FOR_UNLISTED = ("patternProperties", "additionalProperties")


class Parameter:
    def __init__(self, branches: Sequence[Json]) -> None:
        self.branches = branches
        self.types = {type_of(branch) for branch in branches} or {"string"}
        self.is_listed = bool(branches) and all("const" in branch for branch in branches)
        self._values = ChainMap({repr(branch["const"]): None for branch in branches if "const" in branch})

    @classmethod
    def any_of(cls, parameters: Sequence["Parameter"]) -> "Parameter":
        """For reading values only. It is made while an answer streams, so it copies no enum."""
        union = cls([{"type": kind} for kind in {kind for each in parameters for kind in each.types}])
        union._values.maps += [each._values for each in parameters]
        return union

    def must_be_text(self, beginning: str) -> bool:
        """For a value that is not read as a list or an object."""
        if self.types == {"string"}:
            return True
        bare = beginning.strip()
        is_quoted = bare.startswith('"') and "string" not in self.types
        return not (is_quoted or _MAY_BE_SCALAR.fullmatch(bare) or any(w.startswith(bare) for w in WORDS))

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
        return (
            repr(value) in self._values if self.is_listed or not self.branches else self._has_type_of(value)
        )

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

    def fit(self, names: Set[str], allows: Callable[[Parameter, str], bool]) -> tuple[int, float, int]:
        """Greater is better: the fewest faults, and then the narrowest demands, which name a variant."""
        faults, narrowness = len(self.required - names), 0.0
        for name in names:
            parameter = self.find(name)
            faults += not allows(parameter, name) if parameter else self.is_closed
            narrowness += 1 / len(parameter.branches) if parameter and parameter.is_listed else 0
        return -faults, narrowness, len(self.required)


class Signature(NamedTuple):
    branches: Sequence[Json] = ()  # of the whole schema
    variants: Sequence[Variant] = ()

    def parameter(self, name: str) -> Parameter:
        return Parameter.any_of(self._found(name))

    def takes(self, name: str) -> bool:
        return bool(self._found(name)) or not any(variant.parameters for variant in self.variants)

    def given(self, name: str, text: str) -> "Signature":
        """Without the variants that this argument rules out, as a discriminator does."""
        allows = cache(lambda parameter: not (parameter and parameter.is_listed) or parameter.allows(text))
        left = [variant for variant in self.variants if allows(variant.parameters.get(name))]
        return self._replace(variants=left or self.variants)

    def depends_on_others(self, name: str) -> bool:
        """Whether it is text in one variant, and may be something else in another."""
        types = {frozenset(parameter.types) for parameter in self._found(name)}
        return len(types) > 1 and any("string" in each for each in types)

    def settle(self, texts: Mapping[str, str]) -> dict[str, Parameter]:
        """Each argument of a whole call, as the variants have it that the call fits best."""
        allows = cache(lambda parameter, name: parameter.allows(texts[name]))
        fits = [(variant.fit(texts.keys(), allows), variant) for variant in self.variants]
        fewest_faults = max(fit[0] for fit, _ in fits)

        def settled(name: str) -> Parameter:
            found = [
                (fit, p) for fit, variant in fits if fit[0] == fewest_faults and (p := variant.find(name))
            ]
            best = max((fit for fit, _ in found), default=None)
            return Parameter.any_of([parameter for fit, parameter in found if fit == best])

        return {name: settled(name) for name in texts}

    def _found(self, name: str) -> list[Parameter]:
        return [parameter for variant in self.variants if (parameter := variant.find(name))]


def _any_name(name: str) -> bool:
    return True


class SchemaReader:
    """One for each request."""

    def __init__(self) -> None:
        self._keywords = self._pattern_characters = 0
        self._matchers: dict[str, Callable[[str], bool] | None] = {}

    def signature(self, schema: Json) -> Signature:
        flattener, known = Flattener(schema, self.count), dict[tuple[int, ...], Parameter]()

        def read(*values: Any) -> Parameter:
            self.count(len(values))
            if (key := tuple(map(id, values))) not in known:  # variants share most of their parameters
                both = {"allOf": list(values)} if values[1:] else values[0]
                known[key] = Parameter(flattener.branches(both))
            return known[key]

        def variant(branch: Json) -> Variant:
            layers = [branch, *(layer for layer in keyword(branch, "allOf", list) if isinstance(layer, dict))]
            patterns = [
                each for layer in layers for each in keyword(layer, "patternProperties", dict).items()
            ]
            others = [
                layer.get("additionalProperties", layer.get("unevaluatedProperties")) for layer in layers
            ]
            opened = [layer for layer in layers if any(keyword(layer, name, dict) for name in _FOR_UNLISTED)]
            self.count(len(layers) + len(required := keyword(branch, "required", list)))
            return Variant(
                {
                    name: read(value, *self._also_for(name, opened))
                    for name, value in keyword(branch, "properties", dict).items()
                },
                [(self._matcher(pattern) or _any_name, read(value)) for pattern, value in patterns],
                next((read(value) for value in others if isinstance(value, dict)), None),
                {name for name in required if isinstance(name, str)},
                is_closed=others[0] is False,
            )

        branches = flattener.branches(schema)
        if len(objects := [branch for branch in branches if type_of(branch) == "object"]) > _MOST_VARIANTS:
            message = f"tools: a tool's parameters may have at most {_MOST_VARIANTS} alternatives"
            raise ApiError(400, message, param="tools")
        return Signature(branches, [variant(branch) for branch in objects])

    def _also_for(self, name: str, layers: list[Json]) -> Iterator[Any]:
        """A listed property must also meet the patterns that match it, and schemas that do not list it."""
        for layer in layers:
            patterns = keyword(layer, "patternProperties", dict)
            self.count(1 + len(patterns) * (1 + len(name) // 64))  # a long name takes long to match
            matchers = [(self._matcher(pattern), value) for pattern, value in patterns.items()]
            yield from (value for matches, value in matchers if matches and matches(name))
            is_covered = any((matches or _any_name)(name) for matches, _ in matchers)
            if not (is_covered or name in keyword(layer, "properties", dict)):
                yield from filter(None, [keyword(layer, "additionalProperties", dict)])

    def _matcher(self, pattern: str) -> Callable[[str], bool] | None:
        """Rust's engine cannot be made to backtrack. None for a pattern that is beyond it."""
        if pattern not in self._matchers:
            self._matchers[pattern] = None
            repeats = re.findall(r"(\d{1,9})\s*,?\s*\}", pattern[:_MOST_PATTERN_CHARACTERS])
            size = len(pattern) * math.prod(max(1, int(count)) for count in repeats)
            if self._pattern_characters + size <= _MOST_PATTERN_CHARACTERS:
                self._pattern_characters += size
                with suppress(SchemaError):
                    validator = SchemaValidator(core_schema.str_schema(pattern=pattern))
                    self._matchers[pattern] = validator.isinstance_python
        return self._matchers[pattern]

    def count(self, keywords: int) -> None:
        self._keywords += keywords
        if self._keywords > _MOST_KEYWORDS:
            message = f"tools: with references resolved, the parameters have over {_MOST_KEYWORDS} keywords"
            raise ApiError(400, message, param="tools")
