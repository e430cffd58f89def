"""A request's id, which every service logs, and the router's line about its end."""

import logging
import secrets
from collections.abc import Sequence

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transom.serving.logs import log_request
from transom_router.errors import ApiError
from transom_router.output.choice import Choice
from transom_router.reply import outcome_of


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Handlers find the id in `request.state.id`, and clients in the header that their library reads."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope.setdefault("state", {})["id"] = secrets.token_hex(12)

        async def send_with_id(message: Message) -> None:
            if "status" in message:
                added = [(name, request_id.encode()) for name in (b"x-request-id", b"request-id")]
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        await app(scope, receive, send_with_id)

    return identified


def log_end(
    request: Request, failure: BaseException | None, seconds: float, choices: Sequence[Choice]
) -> None:
    fields: dict[str, object] = {"route": request.scope["path"], "outcome": outcome_of(failure)}
    if isinstance(failure, ApiError):
        fields |= {"status": failure.status, "code": failure.code}  # its message may quote the request
    if choices:
        prompts, report = [choice for choice in choices if choice.stands_for_prompt], choices[0].report
        fields |= {
            "prompt_tokens": sum(len(choice.prompt) for choice in prompts),
            "cached_tokens": sum(choice.report.cached_tokens for choice in prompts),
            "output_tokens": sum(len(choice.output) for choice in choices),
            "migrations": sum(choice.report.migrations for choice in choices),
            "prefill_worker": report.prefill_worker,
            "decode_worker": report.decode_worker,
        }
    log_request(request.state.id, "request ended", level=logging.INFO, seconds=round(seconds, 3), **fields)
