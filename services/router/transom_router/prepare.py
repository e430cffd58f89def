"""From a request body to the sequences to generate."""

import secrets
from collections.abc import Mapping

from transom.wire.media import Inspected, Media
from transom.wire.messages import Sampling
from transom_router.choice import Choice
from transom_router.errors import ApiError
from transom_router.schemas import MAX_CHOICES, ChatBody, CompletionBody, GenerationBody
from transom_router.text import Detokenizer, StopScanner
from transom_router.vocabulary import Vocabulary

_COMPLETION_DEFAULT_TOKENS = 16
_MOST_PROMPT_TOKENS = 1 << 24  # every choice carries its prompt to a worker


def prepare_choices(
    body: ChatBody | CompletionBody, vocabulary: Vocabulary, context: int, inspected: Mapping[str, Inspected]
) -> list[Choice]:
    media: list[Media] = []
    if isinstance(body, ChatBody):
        tokens, media = vocabulary.encode_chat(body, context, inspected)
        prompts = [tokens]
        param, default = "messages", context
    else:
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts must be at most {MAX_CHOICES}", param="n")
        special = body.add_special_tokens
        prompts = [
            vocabulary.encode(prompt, context, add_special_tokens=special)
            if isinstance(prompt, str)
            else prompt
            for prompt in body.prompt
        ]
        param, default = "prompt", max(_COMPLETION_DEFAULT_TOKENS, body.min_tokens)
    asked = body.max_completion_tokens or body.max_tokens
    vocabulary.check_ids(body.stop_token_ids, "stop_token_ids")

    choices: list[Choice] = []
    for prompt in prompts:
        vocabulary.check_ids(prompt, param)
        _check_length(len(prompt), asked, context, param)
        if body.n * sum(map(len, prompts)) > _MOST_PROMPT_TOKENS:
            raise ApiError(400, f"n times the prompt tokens must be at most {_MOST_PROMPT_TOKENS}", param="n")
        max_tokens = asked or min(default, context - len(prompt))
        if body.min_tokens > max_tokens:
            raise ApiError(400, f"min_tokens must be at most max_tokens, {max_tokens}", param="min_tokens")
        for repeat in range(body.n):
            detokenizer = Detokenizer(vocabulary.decode, () if isinstance(body, ChatBody) else prompt)
            sampling = _sampling(body, vocabulary, max_tokens, repeat)
            stops = StopScanner(body.stop)
            choices.append(
                Choice(
                    len(choices), prompt, sampling, body.cache_salt, detokenizer, stops, repeat == 0, media
                )
            )
    return choices


def _check_length(prompt_tokens: int, max_tokens: int | None, context: int, param: str) -> None:
    if prompt_tokens == 0:
        raise ApiError(400, "the prompt is empty", param=param)
    if prompt_tokens + (max_tokens or 1) > context:
        answer = (
            f"max_tokens asks for {max_tokens} more" if max_tokens else "an answer needs at least one more"
        )
        raise ApiError(
            400,
            f"the maximum context length is {context} tokens; the prompt has {prompt_tokens} and {answer}",
            param=param if prompt_tokens >= context else "max_tokens",
            code="context_length_exceeded",
        )


def _sampling(body: GenerationBody, vocabulary: Vocabulary, max_tokens: int, repeat: int) -> Sampling:
    def setting(name: str, neutral: float) -> float:
        """The request's value, else the one that the model's authors recommend."""
        values = (getattr(body, name), getattr(vocabulary.defaults, name), neutral)
        return float(next(value for value in values if value is not None))

    seed = secrets.randbits(64) if body.seed is None else body.seed + (repeat << 40)
    return Sampling(
        max_tokens=max_tokens,
        temperature=setting("temperature", 1),
        top_k=max(0, int(setting("top_k", 0))),
        top_p=setting("top_p", 1),
        min_p=setting("min_p", 0),
        seed=(seed + 2**63) % 2**64 - 2**63,
        repetition_penalty=setting("repetition_penalty", 1),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        min_tokens=body.min_tokens,
        stop_token_ids=tuple(
            sorted({*body.stop_token_ids, *(() if body.ignore_eos else vocabulary.end_ids)})
        ),
    )
