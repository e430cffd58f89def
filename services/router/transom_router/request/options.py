"""The options that every generating route takes."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, ValidationError

from transom.errors import SetupError
from transom_router.request.base import Body, Json, Unsupported, first_problem
from transom_router.request.refused import CHANGE_THE_ANSWER, WholeBody

TokenId = Annotated[int, Field(ge=0, strict=True)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, str | list[str]),
]


class SamplingBody(Body):
    """What both a request and the model's authors may set."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)


class GenerationDefaults(SamplingBody):
    eos_token_id: int | list[int] = []


class Options(SamplingBody, WholeBody):
    refused: ClassVar[Unsupported] = CHANGE_THE_ANSWER

    model: str | None = None
    min_tokens: int = Field(0, ge=0)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop_token_ids: list[TokenId] = Field([], max_length=256)
    ignore_eos: bool = False
    stream: bool = False
    cache_salt: str = Field("", max_length=1024)
    chat_template_kwargs: Json = {}

    def options(self) -> Json:
        return {name: getattr(self, name) for name in Options.model_fields}


def read_defaults(fields: dict[str, Any], file: str) -> GenerationDefaults:
    try:
        return GenerationDefaults.model_validate(fields)
    except ValidationError as error:
        raise SetupError("{}.json: {}: {}".format(file, *first_problem(error))) from error
