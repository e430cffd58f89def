"""Answers and stream chunks in OpenAI's shapes."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict
from typing import Any

from transom.wire.media import Inspected
from transom_router.choice import Choice, Delta
from transom_router.schemas import ChatBody, GenerationBody

Json = dict[str, Any]


class OpenAIFormat:
    def __init__(
        self,
        body: GenerationBody,
        model: str,
        request_id: str,
        choices: Sequence[Choice],
        media: Collection[Inspected],
    ) -> None:
        self._media_tokens: Counter[str] = Counter()
        for item in media:
            self._media_tokens[f"{item.use.kind}_tokens"] += sum(item.pieces) - item.audio_rows
            self._media_tokens += Counter(audio_tokens=item.audio_rows)
        self._body, self._choices, self._chat = body, choices, isinstance(body, ChatBody)
        chat_object = "chat.completion.chunk" if body.stream else "chat.completion"
        self._header = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{request_id}",
            "object": chat_object if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()

    def whole(self, deltas: Sequence[Delta]) -> Json:
        texts: list[list[str]] = [[] for _ in self._choices]
        for delta in deltas:
            texts[delta.choice].append(delta.text)
        answers = [Delta(c.index, "".join(texts[c.index]), c.output, c.finish) for c in self._choices]
        return self._header | {"choices": [self._choice(answer) for answer in answers]} | self._accounts()

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        shown = [delta for delta in deltas if delta.text or delta.finish or self._body.return_token_ids]
        return [self._header | {"choices": [self._choice(delta)]} for delta in shown]

    def closing_chunks(self) -> list[Json]:
        return (
            [self._header | {"choices": []} | self._accounts()]
            if self._body.stream_options.include_usage
            else []
        )

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.choice, "logprobs": None, "finish_reason": delta.finish}
        if self._chat:
            role = {} if delta.choice in self._begun else {"role": "assistant"}
            choice["delta" if self._body.stream else "message"] = role | {"content": delta.text}
            self._begun.add(delta.choice)
        else:
            choice["text"] = delta.text
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _accounts(self) -> Json:
        firsts = [choice for choice in self._choices if choice.stands_for_prompt]
        prompt_tokens = sum(len(choice.prompt) for choice in firsts)
        completion_tokens = sum(len(choice.output) for choice in self._choices)
        report = {
            name: sum(getattr(choice.report, name) for choice in firsts) if isinstance(value, int) else value
            for name, value in asdict(firsts[0].report).items()
        }
        for name in ("transferred_bytes", "migrations"):
            report[name] = sum(getattr(choice.report, name) for choice in self._choices)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(choice.report.cached_tokens for choice in firsts),
                **self._media_tokens,
            },
        }
        return {"usage": usage, "kv_report": report}
