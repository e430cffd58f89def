"""OpenAI's responses."""

from collections.abc import Iterator, Sequence
from itertools import count

from transom_router.apis.common.shape import Answer, Shape, new_id
from transom_router.apis.responses.body import ResponsesBody
from transom_router.apis.responses.codex import FULL_CONTEXT, INTERRUPTED
from transom_router.apis.responses.items import pack_reasoning
from transom_router.errors import ApiError, Overflow
from transom_router.formats.pieces import Kind, Piece
from transom_router.generation.choice import Delta
from transom_router.request.base import Json
from transom_router.request.messages import read_arguments

# For each type of item: its id's prefix, the name of its text's events, and that text's field.
_FORMS = {
    "message": ("msg_", "output_text", "text"),
    "reasoning": ("rs_", "reasoning_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc_", "", "arguments"),
}


def _failure_code(error: ApiError) -> str:
    """By it, an agent decides whether to retry, to compact its history or to give up."""
    if error.status >= 500:
        return "server_error"
    if error.status == 429:
        return "rate_limit_exceeded"
    return error.code if error.code == "context_length_exceeded" else "invalid_prompt"


def _usage(prompt: int, cached: int = 0, output: int = 0, reasoning: int = 0) -> Json:
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + output,
    }


class _Item:
    def __init__(self, kind: Kind, head: Json, index: int, *, is_summarised: bool) -> None:
        """A summary is the reasoning itself. Codex shows no other."""
        self.kind, self.head, self.texts = kind, head, list[str]()
        prefix, self.stream, self.field = _FORMS[head["type"]]
        self._id, self._call_id = new_id(prefix), new_id("call_")
        place: Json = {"item_id": self._id, "output_index": index}
        self.place = place | ({} if kind == "call" else {"content_index": 0})
        self.summary_place = place | {"summary_index": 0} if is_summarised and kind == "reasoning" else {}
        self.extras: Json = {"logprobs": []} if kind == "text" else {}

    def part(self) -> Json:
        part: Json = {"type": self.stream, "text": "".join(self.texts)}
        return part | ({"annotations": [], "logprobs": []} if self.kind == "text" else {})

    def summary(self) -> Json:
        return {"type": "summary_text", "text": "".join(self.texts)}

    def describe(self, status: str) -> Json:
        item, content = {"id": self._id, "status": status} | self.head, [self.part()] if self.texts else []
        if self.kind == "call":
            text = "".join(self.texts)
            return item | {
                "call_id": self._call_id,
                self.field: text if self.stream else read_arguments(text),
            }
        if self.kind == "reasoning":
            return item | {
                "summary": [self.summary()] if content and self.summary_place else [],
                "content": content,
            }
        return item | {"role": "assistant", "content": content}


class ResponsesShape(Shape):
    def __init__(self, answer: Answer, body: ResponsesBody) -> None:
        super().__init__(answer)
        self._body, self._numbers, self._begun = body, count(), False
        self._done: list[Json] = []
        self._open: _Item | None = None

    def whole(self, deltas: Sequence[Delta]) -> Json:
        self.events(self.answer.joined(deltas))
        response: Json = self.closing()[-1]["response"]
        return response

    def events(self, deltas: Sequence[Delta]) -> list[Json]:
        opening = self._begin()
        return opening + [event for delta in deltas for piece in delta.pieces for event in self._add(piece)]

    def keep_alive(self) -> list[Json]:
        """Codex's idle timer ignores comments, and other clients refuse events that they do not know."""
        if not self.answer.choices:
            return []  # the first event repeats the request, which is not yet read
        if self._open and self._open.stream:
            return list(self._deltas(self._open, ""))
        return self._begin() or [self._event("in_progress", response=self._response("in_progress"))]

    def closing(self) -> list[Json]:
        answer, status = (
            self.answer,
            "incomplete" if self.answer.choices[0].finish == "length" else "completed",
        )
        events, response = list(self._close(status)), self._response(status)
        response["usage"] = usage = _usage(
            answer.prompt_tokens, answer.total("cached_tokens"), answer.output_tokens, answer.reasoning_tokens
        )
        if status == "incomplete" and answer.choices[0].may_fill_context and self._body.can_compact:
            response |= INTERRUPTED | {"usage": usage | FULL_CONTEXT}
        return [*events, self._event(status, response=response | {"kv_report": answer.kv_report()})]

    def streams(self, error: ApiError) -> bool:
        """As at OpenAI. Codex takes a 400 for a mistake of its own."""
        return isinstance(error, Overflow)

    def failure(self, error: ApiError) -> list[Json]:
        """Some clients look for the first event, and others for the second."""
        if isinstance(error, Overflow) and error.interrupts:
            usage = _usage(error.tokens or error.context) | FULL_CONTEXT
            response = self._response("incomplete") | INTERRUPTED | {"usage": usage}
            return [*self._begin(), self._event("incomplete", response=response)]
        opening, reason = self._begin(), {"code": _failure_code(error), "message": str(error)}
        failed = self._event("failed", response=self._response("failed") | {"error": reason})
        flat = {"type": "error", "sequence_number": next(self._numbers), "param": error.param, **reason}
        return [*opening, failed, flat | error.body()]

    def _begin(self) -> list[Json]:
        names, self._begun = () if self._begun else ("created", "in_progress"), True
        return [self._event(name, response=self._response("in_progress")) for name in names]

    def _add(self, piece: Piece) -> Iterator[Json]:
        (kind, text), item = piece, self._open
        if item is None or kind == "call" or kind not in ("arguments", item.kind):
            yield from self._close("completed")
            head = (
                self._body.call_item(text)
                if kind == "call"
                else {"type": "message" if kind == "text" else kind}
            )
            is_summarised = self._body.reasoning.summary != "none"
            item = self._open = _Item(kind, head, len(self._done), is_summarised=is_summarised)
            yield self._event(
                "output_item.added", output_index=len(self._done), item=item.describe("in_progress")
            )
            if kind == "call":
                return
            yield self._event("content_part.added", **item.place, part=item.part())
            if item.summary_place:
                yield self._event("reasoning_summary_part.added", **item.summary_place, part=item.summary())
        item.texts.append(text)
        yield from self._deltas(item, text)

    def _deltas(self, item: _Item, text: str) -> Iterator[Json]:
        if item.stream:
            yield self._event(f"{item.stream}.delta", **item.place, **item.extras, delta=text)
        if item.summary_place:
            yield self._event("reasoning_summary_text.delta", **item.summary_place, delta=text)

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._open) is None:
            return
        text, described = "".join(item.texts), item.describe(status)
        named = {"name": item.head["name"]} if item.head["type"] == "function_call" else {}
        if item.stream:
            yield self._event(
                f"{item.stream}.done", **item.place, **item.extras, **named, **{item.field: text}
            )
        if item.kind != "call":
            yield self._event("content_part.done", **item.place, part=item.part())
        if item.summary_place:
            yield self._event("reasoning_summary_text.done", **item.summary_place, text=text)
            yield self._event("reasoning_summary_part.done", **item.summary_place, part=item.summary())
        if item.kind == "reasoning" and "reasoning.encrypted_content" in self._body.include:
            described["encrypted_content"] = pack_reasoning(text)
        yield self._event("output_item.done", output_index=len(self._done), item=described)
        self._done.append(described)

    def _named_choice(self, name: str) -> Json:
        is_custom = self._body.call_item(name)["type"] == "custom_tool_call"
        return {"type": "custom" if is_custom else "function", "name": name}

    def _event(self, event: str, **fields: object) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        body, (mode, names, is_single) = self._body, self._body.tool_choice
        echoed = (
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "temperature",
            "top_p",
        )
        return {
            "id": f"resp_{self.answer.id}",
            "object": "response",
            "created_at": self.answer.created,
            "model": self.answer.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": list(self._done),
            "usage": None,
            "store": False,
            "tools": [tool.model_dump(exclude_unset=tool.type != "function") for tool in body.tools],
            "tool_choice": self._named_choice(names[0]) if names and is_single else mode,
            **{name: getattr(body, name) for name in echoed},
        }
