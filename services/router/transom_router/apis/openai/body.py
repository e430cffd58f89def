"""The bodies of /tokenize and /detokenize. OpenAI's other bodies are the router's own, in `request.chat`."""

from typing import Self

from pydantic import Field, model_validator

from transom_router.errors import ApiError
from transom_router.request.base import Body
from transom_router.request.chat import ChatPrompt
from transom_router.request.messages import Message
from transom_router.request.options import TokenId


class TokenizeBody(ChatPrompt):
    model: str | None = None
    messages: list[Message] = Field([], fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.messages and self.prompt is not None:
            raise ApiError(400, "give either prompt or messages, not both", param="prompt")
        if self.messages and self.add_special_tokens and "add_special_tokens" in self.model_fields_set:
            message = "add_special_tokens is not supported with messages, whose template adds them"
            raise ApiError(400, message, param="add_special_tokens", code="unsupported_parameter")
        return self


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[TokenId] = Field(fail_fast=True)
