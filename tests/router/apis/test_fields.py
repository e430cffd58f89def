"""Each field that the official clients can send is read, refused, or listed here as changing no answer."""

from typing import Literal, get_args, get_origin

import pytest
from anthropic.types import message_create_params as stable_messages
from anthropic.types.beta import message_create_params as beta_messages
from openai.types import completion_create_params as completions
from openai.types.chat import completion_create_params as chats
from openai.types.responses import response_create_params as responses
from typing_extensions import get_type_hints, is_typeddict

from transom_router.apis.anthropic.body import MessagesBody
from transom_router.apis.responses.body import ResponsesBody
from transom_router.errors import ApiError
from transom_router.request.base import Body, validate
from transom_router.request.chat import ChatBody, CompletionBody

# Billing, routing, storage and caching; and hints that coding agents send by default.
HARMLESS = {
    *("user", "metadata", "safety_identifier", "service_tier", "speed", "store", "storage_routing"),
    *("access_programs", "billing_policy", "inference_geo", "user_profile_id", "workspace_id", "betas"),
    *("fallbacks", "fallback_credit_token", "server_timeout_minutes", "diagnostics", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "stream_options"),
    # Of hosted tools, which are left out.
    "max_tool_calls",
    *(f"McpServer.{name}" for name in ("type", "url", "authorization_token", "tool_configuration")),
    "truncation",  # a prompt that would need it is refused
    *("StreamOptions.include_obfuscation", "CacheOptions.mode", "CacheOptions.ttl"),
    *("CacheOptions.comparison_response_id", "Thinking.display", "Thinking.block_binding"),
    *("verbosity", "TextOptions.verbosity", "SchemaTool.eager_input_streaming"),
    *("DocumentBlock.citations", "SearchResultBlock.citations"),  # no answer has any
    *("SchemaFormat.name", "ResponseFormat.name", "ImageSource.media_type", "AudioPart.format"),
    # Read by another name.
    *("Reasoning.generate_summary", "InputFormat.grammar", "ChangedTool.server_name", "ChangedTool.type"),
    # Of files that are left out.
    *("ImageSource.file_id", "DocumentSource.file_id", "DocumentSource.url", "AudioPart.file_id"),
    *("FilePart.file_id", "FilePart.file_url", "FilePart.detail"),
    # Notes on the history.
    *("TextBlock.citations", "ThinkingBlock.signature", "ThinkingBlock.data", "HostedResultBlock.caller"),
    *(f"ToolUseBlock.{name}" for name in ("caller", "server_name", "toolset_name")),
    *(f"CompactionBlock.{name}" for name in ("encrypted_content", "signature", "tool_changes")),
    *(f"RecordBlock.{name}" for name in ("from", "to", "trigger", "mcp_server_name", "tools")),
    *("TextPart.annotations", "TextPart.logprobs", "MessageItem.phase", "ToolResultBlock.toolset_name"),
    *("OutputItem.name", "OutputItem.namespace", "ToolsItem.role"),
    *(
        f"{item}Item.{name}"
        for item in ("Message", "Reasoning", "Call", "CustomCall", "SearchCall", "Output", "Tools", "Update")
        for name in ("id", "status", "async", "caller", "execution")
    ),
    "Message.name",  # the template gets it
}
HARMLESS_ANYWHERE = {"cache_control", "prompt_cache_breakpoint"}


def leaves(annotation):
    if get_origin(annotation) is Literal or not get_args(annotation):
        return [annotation]
    return [leaf for argument in get_args(annotation) for leaf in leaves(argument)]


def tags(annotation):
    return {tag for leaf in leaves(annotation) for tag in get_args(leaf)}


def refuses(body, name):
    try:
        validate(body, {name: {"something": "else"}})
    except ApiError as error:
        return (error.param, error.code) == (name, "unsupported_parameter")
    return False


def unhandled(params, body, prefix=""):
    """An object whose type no body takes is refused whole, so only the others are followed."""
    read = {field.alias or name: field.annotation for name, field in body.model_fields.items()}
    for name, annotation in get_type_hints(params).items():
        if name not in read:
            if not (refuses(body, name) or name in HARMLESS_ANYWHERE or prefix + name in HARMLESS):
                yield prefix + name
            continue
        ours = [leaf for leaf in leaves(read[name]) if isinstance(leaf, type) and issubclass(leaf, Body)]
        for theirs in filter(is_typeddict, leaves(annotation)):
            kinds = tags(get_type_hints(theirs).get("type"))
            for inner in ours:
                if (
                    "type" not in inner.model_fields
                    or not kinds
                    or kinds & tags(inner.model_fields["type"].annotation)
                ):
                    yield from unhandled(theirs, inner, f"{inner.__name__}.")


@pytest.mark.parametrize(
    ("params", "body"),
    [
        (chats.CompletionCreateParamsStreaming, ChatBody),
        (completions.CompletionCreateParamsStreaming, CompletionBody),
        (responses.ResponseCreateParamsStreaming, ResponsesBody),
        (stable_messages.MessageCreateParamsStreaming, MessagesBody),
        (beta_messages.MessageCreateParamsStreaming, MessagesBody),
    ],
)
def test_no_field_of_the_clients_is_overlooked(params, body):
    assert set(unhandled(params, body)) == set()


def test_a_field_that_is_taken_off_the_list_is_found_however_deep(monkeypatch):
    dropped = {"speed", "ImageSource.media_type"}
    monkeypatch.setitem(globals(), "HARMLESS", HARMLESS - dropped)
    assert set(unhandled(beta_messages.MessageCreateParamsStreaming, MessagesBody)) == dropped


@pytest.mark.parametrize(
    "switch",
    [
        {"thinking": {"type": "disabled"}},
        {"enable_thinking": False},
        {"reasoning": {"enabled": False}},
        {"reasoning": {"effort": "none"}},
        {"reasoning_effort": "none"},
    ],
)
def test_responses_take_each_switch_for_thinking(switch):
    chat = validate(ResponsesBody, {"input": "Hi"} | switch).translate()
    assert chat.template_variables()["enable_thinking"] is False
