"""Request bodies. Unknown fields and nulls are ignored, unless ignoring them would change the result."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from transom.errors import SetupError
from transom_router.errors import ApiError
from transom_router.parts import MediaPart, read_part

MAX_CHOICES = 128
MAX_MESSAGES = 32_768
TokenId = Annotated[int, Field(ge=0, strict=True)]
_PARTS: TypeAdapter[list[str | MediaPart]] = TypeAdapter(list[Annotated[Any, PlainValidator(read_part)]])


class Body(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    # Fields that are not implemented, with the values that ask for nothing.
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and not any(given[name] == v and type(given[name]) is type(v) for v in harmless):
                raise ApiError(400, f"{name} is not supported", param=name, code="unsupported_parameter")
        return given


class StreamOptions(Body):
    include_usage: bool = False


class SamplingBody(Body):
    """What both a request and the model's authors may set."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)


class GenerationDefaults(SamplingBody):
    eos_token_id: int | list[int] = []


class GenerationBody(SamplingBody):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
        "logit_bias": ({},),
        "response_format": ({"type": "text"},),
        "echo": (False,),
        "suffix": ("",),
        "best_of": (1,),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "audio": (),
        "modalities": (["text"],),
        "continue_final_message": (False,),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
        "use_beam_search": (False,),
        "truncate_prompt_tokens": (),
        "bad_words": ([],),
        "allowed_token_ids": (),
        "structured_outputs": ({},),
        **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex"), ()),
    }

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=64)
    stop_token_ids: list[TokenId] = Field([], max_length=256)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str = Field("", max_length=1024)
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class Message(Body):
    model_config = ConfigDict(extra="allow")  # templates read fields such as `name`

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] = ""  # a list holds text and `MediaPart`s

    @field_validator("content", mode="plain")
    @classmethod
    def _read_parts(cls, content: Any) -> str | list[str | MediaPart]:
        if isinstance(content, str):
            return content
        if not isinstance(content, list):
            raise ValueError("it must be text or a list of parts")
        return _PARTS.validate_python(content)

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role not in ("assistant", "tool") and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self


class ChatPrompt(Body):
    messages: list[Message] = Field(min_length=1)
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    def media(self) -> list[tuple[str, MediaPart]]:
        """Each is named by its place in the request."""
        return [
            (f"messages.{number}.content.{index}", part)
            for number, message in enumerate(self.messages)
            if isinstance(message.content, list)
            for index, part in enumerate(message.content)
            if isinstance(part, MediaPart)
        ]


class ChatBody(GenerationBody, ChatPrompt):
    pass


class CompletionBody(GenerationBody):
    prompt: list[str | list[int]] = Field(max_length=MAX_CHOICES)
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> Any:
        def is_prompt(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and all(type(v) is int for v in value))

        if is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_prompt, prompt)):
            return prompt
        raise ValueError("it must be text, a list of token ids, or a list of either")


class TokenizeBody(ChatPrompt):
    model: str | None = None
    messages: list[Message] = []
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[TokenId]


BodyType = TypeVar("BodyType", bound=Body)


def parse_body(kind: type[BodyType], raw: bytes) -> BodyType:
    try:
        fields = from_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise ApiError(400, f"the request body is not valid JSON: {error}", code="invalid_json") from error
    if not isinstance(fields, dict):
        raise ApiError(400, "the request body must be a JSON object", code="invalid_json")
    if isinstance(messages := fields.get("messages"), list) and len(messages) > MAX_MESSAGES:
        raise ApiError(400, f"messages: at most {MAX_MESSAGES} are allowed", param="messages")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        param, reason = _first_problem(error)
        raise ApiError(400, f"{param}: {reason}", param=param, code="invalid_value") from error


def read_defaults(fields: dict[str, Any], file: str) -> GenerationDefaults:
    try:
        return GenerationDefaults.model_validate(fields)
    except ValidationError as error:
        raise SetupError("{}.json: {}: {}".format(file, *_first_problem(error))) from error


def _first_problem(error: ValidationError) -> tuple[str, str]:
    first = error.errors(include_input=False)[0]
    return ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
