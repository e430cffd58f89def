"""The form that a request holds its answer to, in OpenAI's, vLLM's and SGLang's spellings."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from transom_router.errors import ApiError
from transom_router.request.base import Body, Unsupported
from transom_router.request.tools import Schema

_MOST_GRAMMAR_CHARACTERS, _MOST_CHOICES = 1 << 16, 16_384
_ANY_OBJECT = {"type": "object"}
WHITESPACE = r"[ \n\t]{1,40}"  # unbounded, it is where a weak model gets stuck
Kind = Literal["json", "regex", "choice", "grammar"]


def _read_schema(given: Any) -> Any:
    return from_json(given or "null") if isinstance(given, str) else given


_AnySchema = Annotated[Schema | None, BeforeValidator(_read_schema)]
_Source = Annotated[str, Field(max_length=_MOST_GRAMMAR_CHARACTERS)]
_Choices = Annotated[list[_Source] | None, Field(min_length=1, max_length=_MOST_CHOICES, fail_fast=True)]


class AnswerFormat(NamedTuple):
    param: str  # the field that asked for it
    kind: Kind
    value: Any
    strict: bool = True
    description: str = ""
    whitespace: str = WHITESPACE  # a pattern for what may stand between JSON's tokens


class SchemaFormat(Body):
    value: Schema = Field(default=_ANY_OBJECT, alias="schema")
    strict: bool = True
    description: str = ""


class ResponseFormat(SchemaFormat):
    """Chat completions put the schema under `json_schema`, and the other APIs beside the type."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SchemaFormat | None = None

    @property
    def wanted(self) -> SchemaFormat | None:
        return None if self.type == "text" else self.json_schema or self


class StructuredOutputs(Body):
    unsupported: ClassVar[Unsupported] = {"structural_tag": (), "disable_additional_properties": (False,)}

    value: _AnySchema = Field(default=None, alias="json")
    json_object: bool = False
    regex: _Source = ""
    choice: _Choices = None
    grammar: _Source = ""
    disable_any_whitespace: bool = False
    whitespace_pattern: _Source | None = None


class Formatted(Body):
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    # vLLM's older fields
    guided_json: _AnySchema = None
    guided_regex: _Source = ""
    guided_choice: _Choices = None
    guided_grammar: _Source = ""
    guided_whitespace_pattern: _Source | None = None
    # SGLang's, and llama.cpp's `grammar`
    json_schema: _AnySchema = None
    regex: _Source = ""
    ebnf: _Source = ""
    grammar: _Source = ""

    @model_validator(mode="after")
    def _check_formats(self) -> Self:
        if len(params := [each.param for each in self._formats()]) > 1:
            message = f"{params[1]}: it cannot be combined with {params[0]}, as an answer has one format"
            raise ApiError(400, message, param=params[1])
        return self

    @property
    def answer_format(self) -> AnswerFormat | None:
        options = self.structured_outputs
        patterns = (options.whitespace_pattern, self.guided_whitespace_pattern, WHITESPACE)
        whitespace = "" if options.disable_any_whitespace else next(p for p in patterns if p is not None)
        return next((each._replace(whitespace=whitespace) for each in self._formats()), None)

    @property
    def format_param(self) -> str:
        return answer.param if (answer := self.answer_format) else "response_format"

    def _formats(self) -> Iterator[AnswerFormat]:
        if wanted := self.response_format.wanted:
            yield AnswerFormat("response_format", "json", wanted.value, wanted.strict, wanted.description)
        options = self.structured_outputs
        others: list[tuple[str, Kind, Any]] = [
            ("structured_outputs.json", "json", options.value),
            ("structured_outputs.json_object", "json", _ANY_OBJECT if options.json_object else None),
            ("structured_outputs.regex", "regex", options.regex),
            ("structured_outputs.choice", "choice", options.choice),
            ("structured_outputs.grammar", "grammar", options.grammar),
            ("guided_json", "json", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("json_schema", "json", self.json_schema),
            ("regex", "regex", self.regex),
            ("ebnf", "grammar", self.ebnf),
            ("grammar", "grammar", self.grammar),
        ]
        yield from (AnswerFormat(*each) for each in others if each[2] not in (None, ""))
