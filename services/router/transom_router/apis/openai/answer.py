"""Chat completions and completions."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence

from transom_router.apis.common.shape import Answer, Shape, new_id
from transom_router.apis.openai.logprobs import TextScores, chat_logprobs, prompt_logprobs
from transom_router.generation.choice import Delta
from transom_router.prompt.vocabulary import Vocabulary
from transom_router.request.base import Json
from transom_router.request.chat import ChatBody, CompletionBody, GenerationBody


class _Choices(Shape):
    names_events = False

    def __init__(self, answer: Answer, body: GenerationBody, prefix: str, kind: str) -> None:
        super().__init__(answer)
        self._options, self._begun = body, set[int]()
        self._header = {
            "id": prefix + answer.id,
            "object": kind,
            "created": answer.created,
            "model": answer.model,
        }

    @abstractmethod
    def _content(self, delta: Delta, *, first: bool) -> Json: ...

    def whole(self, deltas: Sequence[Delta]) -> Json:
        choices = [self._choice(delta) for delta in self.answer.joined(deltas)]
        return self._header | {"choices": choices} | self._accounts()

    def events(self, deltas: Sequence[Delta]) -> list[Json]:
        return [
            self._header | {"choices": [self._choice(delta)]}
            for delta in deltas
            if delta.pieces or delta.finish or delta.scores or self._options.return_token_ids
        ]

    def closing(self) -> list[Json]:
        if not self._options.stream_options.include_usage:
            return []
        return [self._header | {"choices": []} | self._accounts()]

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {"index": delta.choice, "logprobs": None, "finish_reason": delta.finish}
        choice |= self._content(delta, first=delta.choice not in self._begun)
        self._begun.add(delta.choice)
        if self._options.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _accounts(self) -> Json:
        answer = self.answer
        usage = {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.output_tokens,
            "total_tokens": answer.prompt_tokens + answer.output_tokens,
            "prompt_tokens_details": {
                "cached_tokens": answer.total("cached_tokens"),
                **answer.media_tokens(),
            },
            "completion_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        }
        return {"usage": usage, "kv_report": answer.kv_report()}


class ChatShape(_Choices):
    def __init__(self, answer: Answer, body: ChatBody, vocabulary: Vocabulary) -> None:
        super().__init__(answer, body, "chatcmpl-", "chat.completion" + ".chunk" * body.stream)
        self._body, self._vocabulary, self._calls = body, vocabulary, Counter[int]()
        self._forms: dict[int, tuple[str, str]] = {}  # of each choice's last call
        self._has_logprobs = body.output_logprobs is not None

    def events(self, deltas: Sequence[Delta]) -> list[Json]:
        """The official client needs several choices to begin in order."""
        if self._begun or self._body.n == 1:
            return super().events(deltas)
        openers = [self._choice(Delta(choice.index, [], [], (), None)) for choice in self.answer.choices]
        return [self._header | {"choices": [opener]} for opener in openers] + super().events(deltas)

    def _content(self, delta: Delta, *, first: bool) -> Json:
        stream = self._body.stream
        calls: list[Json] = []
        message: Json = {"role": "assistant", "content": ""} if first else {}
        for kind, text in delta.pieces:
            if kind == "call":
                self._calls[delta.choice] += 1
                custom = self.answer.choices[delta.choice].custom_inputs
                is_custom = custom and text in custom.names
                form, field = self._forms[delta.choice] = (
                    ("custom", "input") if is_custom else ("function", "arguments")
                )
                calls.append({"id": new_id("call_"), "type": form, form: {"name": text, field: ""}})
            elif kind == "arguments":
                form, field = self._forms[delta.choice]
                calls = calls or [{form: {}}]
                calls[-1][form][field] = text
            else:
                name = "content" if kind == "text" else "reasoning_content"
                message[name] = message.get(name, "") + text
        if calls and stream:
            numbered = enumerate(calls, self._calls[delta.choice] - len(calls))
            message["tool_calls"] = [{"index": index} | call for index, call in numbered]
        elif calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        content: Json = {"delta" if stream else "message": message or {"content": ""}}
        if self._has_logprobs:
            content["logprobs"] = chat_logprobs(delta.token_ids, delta.scores, self._vocabulary)
        return content


class CompletionShape(_Choices):
    def __init__(self, answer: Answer, body: CompletionBody, vocabulary: Vocabulary) -> None:
        super().__init__(answer, body, "cmpl-", "text_completion")
        self._body, self._vocabulary = body, vocabulary
        self._scores = [TextScores(vocabulary, body.logprobs or 0) for _ in answer.choices]

    def _content(self, delta: Delta, *, first: bool) -> Json:
        body, choice, scores = self._body, self.answer.choices[delta.choice], self._scores[delta.choice]
        content: Json = {"text": "".join(piece.text for piece in delta.pieces)}
        if first and body.echo:
            prompt = body.prompt[delta.choice // body.n]
            said = prompt if isinstance(prompt, str) else self._vocabulary.decode(prompt, keep_special=True)
            content["text"] = said + content["text"]
            if body.logprobs is not None:
                scores.add(choice.prompt, [None, *choice.prompt_scores], said)
        if body.logprobs is not None:
            scores.add(delta.token_ids, delta.scores)
            content["logprobs"] = scores.take()
        if first and body.prompt_logprobs is not None:
            content["prompt_logprobs"] = prompt_logprobs(
                choice.prompt, choice.prompt_scores, body.prompt_logprobs, self._vocabulary
            )
        return content
