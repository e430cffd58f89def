"""Anthropic's messages."""

from collections.abc import Iterator, Sequence

from transom_router.apis.common.shape import Answer, Shape, new_id
from transom_router.errors import ApiError, Overflow
from transom_router.formats.pieces import Kind, Piece
from transom_router.generation.choice import Delta
from transom_router.request.base import Json
from transom_router.request.messages import read_arguments

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "unsigned"  # clients drop thinking that has none


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = str(error)
    if isinstance(error, Overflow):  # on just these words an agent compacts, and the numbers say by how much
        counted = f"{error.tokens} tokens > {min(error.context, error.tokens - 1)} maximum"
        message = f"prompt is too long: {counted if error.tokens else message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


def _block(kind: Kind, text: str) -> Json:
    if kind == "call":
        return {"type": "tool_use", "id": new_id("toolu_"), "name": text, "input": {}}
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}
    return {"type": "text", "text": text}


class MessagesShape(Shape):
    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self._begun, self._index = False, -1
        self._open: Kind | None = None

    def whole(self, deltas: Sequence[Delta]) -> Json:
        blocks: list[Json] = []
        for kind, text in self.answer.joined(deltas)[0].pieces:
            if kind == "arguments":
                blocks[-1]["input"] = read_arguments(text)
            else:
                blocks.append(_block(kind, text))
        return self._message(blocks) | self._stop() | {"kv_report": self.answer.kv_report()}

    def events(self, deltas: Sequence[Delta]) -> list[Json]:
        events: list[Json] = [] if self._begun else [{"type": "message_start", "message": self._message([])}]
        self._begun = True
        return events + [event for delta in deltas for piece in delta.pieces for event in self._add(piece)]

    def closing(self) -> list[Json]:
        accounts = {"usage": self._usage(), "kv_report": self.answer.kv_report()}
        return [
            *self._close(),
            {"type": "message_delta", "delta": self._stop()} | accounts,
            {"type": "message_stop"},
        ]

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"}]

    def refusal(self, error: ApiError) -> Json:
        return error_body(error)

    def _add(self, piece: Piece) -> Iterator[Json]:
        kind, text = piece
        if kind == "call" or kind not in ("arguments", self._open):
            yield from self._close()
            self._open, self._index = kind, self._index + 1
            yield self._event("start", content_block=_block(kind, text if kind == "call" else ""))
        if kind != "call":
            name, field = _DELTAS[kind]
            yield self._event("delta", delta={"type": name, field: text})

    def _close(self) -> Iterator[Json]:
        if self._open == "reasoning":
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        if self._open:
            yield self._event("stop")

    def _event(self, name: str, **fields: Json) -> Json:
        return {"type": f"content_block_{name}", "index": self._index, **fields}

    def _message(self, blocks: list[Json]) -> Json:
        header = {
            "id": f"msg_{self.answer.id}",
            "type": "message",
            "role": "assistant",
            "model": self.answer.model,
        }
        return header | {
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Json:
        [choice] = self.answer.choices
        reason = "stop_sequence" if choice.stops.matched else _STOP_REASONS[choice.finish or "stop"]
        if choice.finish == "length" and choice.may_fill_context:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": choice.stops.matched}

    def _usage(self) -> Json:
        cached = self.answer.total("cached_tokens")
        return {
            "input_tokens": self.answer.prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.answer.output_tokens,
        }
