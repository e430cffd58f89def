"""The form that a request holds its answer to."""

from typing import Literal

from pydantic import Field

from transom_router.request.base import Body
from transom_router.request.tools import Schema


class SchemaFormat(Body):
    value: Schema = Field(default={"type": "object"}, alias="schema")
    strict: bool = True
    description: str = ""


class ResponseFormat(SchemaFormat):
    """Chat completions put the schema under `json_schema`, and the other APIs beside the type."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SchemaFormat | None = None

    @property
    def wanted(self) -> SchemaFormat | None:
        return None if self.type == "text" else self.json_schema or self


class Formatted(Body):
    response_format: ResponseFormat = ResponseFormat()

    @property
    def answer_format(self) -> SchemaFormat | None:
        return self.response_format.wanted

    @property
    def format_param(self) -> str:
        """The field that asked for it."""
        return "response_format"
