"""A request's id, which every service logs, and the router's line about its end."""

import logging
import secrets
import time
import traceback
from collections.abc import Sequence
from functools import cache

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transom.serving.logs import log_request
from transom_router.errors import ApiError
from transom_router.generation.choice import Choice
from transom_router.http.reply import outcome_of
from transom_router.request.base import Body

_CAUSES = {
    404: "unknown_route",
    405: "wrong_method",
    408: "slow_body",
    500: "internal_error",
    503: "unavailable",
}
# Any other error's message may quote the request.
_OWN_WORDS = {"invalid_api_key", "no_worker", "overloaded", "request_too_large", "shutting_down"}


def with_request_ids(app: ASGIApp) -> ASGIApp:
    """Handlers find the id in `request.state.id`, and clients in the header that their library reads."""

    async def identified(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope.setdefault("state", {})["id"] = secrets.token_hex(12)
        scope["state"]["arrived"] = time.monotonic()

        async def send_with_id(message: Message) -> None:
            if "status" in message:
                added = [(name, request_id.encode()) for name in (b"x-request-id", b"request-id")]
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        await app(scope, receive, send_with_id)

    return identified


def log_end(request: Request, failure: BaseException | None, choices: Sequence[Choice] = ()) -> None:
    """A refusal is a warning, so that text logs show it too."""
    fields: dict[str, object] = {"route": _route(request), "outcome": outcome_of(failure)}
    level = logging.INFO
    if isinstance(failure, ApiError):
        fields, level = fields | _describe(failure), logging.WARNING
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
    seconds = round(time.monotonic() - request.state.arrived, 3)
    log_request(request.state.id, "request ended", level=level, seconds=seconds, **fields)


def _route(request: Request) -> str | None:
    """An unknown path is the user's text, and so is a model's name within a path."""
    if request.path_params or "endpoint" not in request.scope:
        return getattr(request.scope.get("route"), "path", None)
    return str(request.scope["path"])


def _describe(error: ApiError) -> dict[str, object]:
    cause = error.code or _CAUSES.get(error.status, "invalid_request")
    fields: dict[str, object] = {"status": error.status, "code": error.code, "cause": cause}
    if error.code in _OWN_WORDS:
        fields["reason"] = str(error)
    if error.param:
        known = _field_names(Body)
        fields["param"] = ".".join(name if name in known else "*" for name in error.param.split(".")[:8])
    if frames := list(traceback.walk_tb(error.__traceback__)):
        fields["raised_in"] = frames[-1][0].f_code.co_qualname
    return fields


@cache
def _field_names(body: type[Body]) -> frozenset[str]:
    """Those that the APIs define, and so no user chose."""
    return frozenset([*body.model_fields, *body.unsupported]).union(*map(_field_names, body.__subclasses__()))
