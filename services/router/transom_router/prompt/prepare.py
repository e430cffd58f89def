"""From a request body to the sequences to generate."""

import secrets
from array import array
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from transom.wire.media import Inspected
from transom.wire.messages import Sampling
from transom_router.errors import ApiError, Overflow
from transom_router.formats.calls import Syntax
from transom_router.formats.grammars import Demand, Grammar
from transom_router.formats.json_schema import SchemaReader
from transom_router.generation.choice import Choice, ThinkingBudget
from transom_router.generation.custom_input import CustomInputs
from transom_router.generation.text import Detokenizer, StopScanner
from transom_router.prompt.chat import ChatEncoder
from transom_router.prompt.dates import Dates
from transom_router.prompt.tool_order import ToolOrders
from transom_router.prompt.vocabulary import Vocabulary
from transom_router.request.chat import MAX_CHOICES, ChatBody, CompletionBody
from transom_router.request.tools import CustomFunction

_COMPLETION_DEFAULT_TOKENS = 16
# Every choice carries its prompt and its grammar to a worker, and gets its prompt's scores in one message.
_MOST_PROMPT_TOKENS, _MOST_GRAMMAR_CHARACTERS, _MOST_PROMPT_SCORES = 1 << 24, 1 << 25, 1 << 21
_NEVER = -1e9


class Preparer:
    def __init__(self, vocabulary: Vocabulary, chats: ChatEncoder) -> None:
        self._vocabulary, self._chats, self._tool_orders = vocabulary, chats, ToolOrders()
        self._dates = Dates()

    def chat(
        self,
        body: ChatBody,
        salt: str,
        context: int,
        inspected: Mapping[str, Inspected],
        *,
        is_loose: bool = False,
    ) -> list[Choice]:
        form, markers = self._vocabulary.format, self._vocabulary.markers
        self._tool_orders.steady(body, salt)
        now = self._dates.steady(body, salt, datetime.now()) if self._chats.reads_date else None
        tokens, media, opening = self._chats.encode(body, context, inspected, now)
        asked = body.max_completion_tokens or body.max_tokens
        if asked and asked > context - len(tokens):  # agents name a cap without knowing the context
            asked = None
        if asked == 0 and not body.may_only_read:
            raise ApiError(400, "max_tokens: it must be at least 1", param="max_tokens")
        prompt = self._pack(tokens, asked, context, "messages")
        _check_total(body.n, len(prompt))
        budget = self._budget(body, asked or context - len(prompt)) if opening != "answer" else None
        may_steer = not (is_loose or body.min_tokens or body.ignore_eos)  # a grammar would decide the end
        demand = Demand(body, body.answer_format, opening, may_steer, has_budget=budget is not None)
        grammar, syntax = self._rules(demand, is_loose=is_loose)

        choices = self._choices(body, [prompt], salt, grammar, context, 1 if asked == 0 else asked)
        custom = {function.name for function in body.callable if isinstance(function, CustomFunction)}
        for choice in choices:
            choice.media, choice.markers = media, markers
            choice.parser = form.parser(syntax)
            choice.may_fill_context, choice.wants_output = asked is None, asked != 0
            choice.custom_inputs = CustomInputs(custom) if custom else None
            choice.budget = budget
            if body.toolbox.listed and not syntax.tools and (call := form.call_token) is not None:
                biases = dict(choice.sampling.logit_bias) | {call: _NEVER}
                choice.sampling = replace(choice.sampling, logit_bias=tuple(biases.items()))
        return choices

    def completion(self, body: CompletionBody, salt: str, context: int) -> list[Choice]:
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts must be at most {MAX_CHOICES}", param="n")
        asked, top = body.max_completion_tokens or body.max_tokens, body.input_logprobs
        prompts, total = list["array[int]"](), 0
        for given in body.prompt:
            special = body.add_special_tokens
            ids = (
                self._vocabulary.encode(given, context, add_special_tokens=special)
                if isinstance(given, str)
                else given
            )
            prompts.append(self._pack(ids, asked, context, "prompt"))
            _check_total(body.n, total := total + len(ids))
        if asked == 0 and not body.echo and top is None:
            raise ApiError(400, "max_tokens: it must be at least 1, unless echo is set", param="max_tokens")
        if top is not None and (1 + top) * body.n * total > _MOST_PROMPT_SCORES:
            message = f"at most {_MOST_PROMPT_SCORES} log probabilities of prompt tokens can be given at once"
            raise ApiError(400, message, param="logprobs")
        grammar = Grammar(self._vocabulary.markers).for_text(body.answer_format)
        choices = self._choices(body, prompts, salt, grammar, context, 1 if asked == 0 else asked)
        for choice in choices:
            choice.prompt_logprobs, choice.wants_output = top, asked != 0
        return choices

    def _rules(self, demand: Demand, *, is_loose: bool) -> tuple[str, Syntax]:
        """The grammar that an output is written by, and the syntax that it is read by."""
        chat, markers, reader = demand.chat, self._vocabulary.markers, SchemaReader()
        tools = {function.name: reader.signature(function.parameters) for function in chat.callable}
        writer = Grammar(markers, is_loose=is_loose)
        start = self._vocabulary.format.grammar(writer, demand)
        if demand.is_forced and chat.continue_final_message:
            raise ApiError(400, "a continued message cannot be held to a schema or a call", param="messages")
        return start and writer.rules.finish(start), Syntax(
            markers,
            demand.opening,
            tools,
            chat.calls_once,
            is_forced=demand.is_forced,
            held=writer.held,
            is_verbatim=demand.is_verbatim,
            thinks=demand.thinks,
        )

    def _budget(self, body: ChatBody, max_tokens: int) -> ThinkingBudget | None:
        tokens = body.thinking_budget(max_tokens, template_reads_effort=self._chats.reads_effort)
        if tokens is None or tokens >= max_tokens:
            return None
        closing = self._vocabulary.format.closing(may_call=bool(body.callable))
        return ThinkingBudget(tokens, self._vocabulary.encode(closing, 256, add_special_tokens=False))

    def _pack(self, ids: list[int], asked: int | None, context: int, param: str) -> "array[int]":
        """A list takes ten times the memory, for as long as the request lasts."""
        _check_length(len(ids), asked, context, param)
        self._vocabulary.check_ids(ids, param)
        return array("I", ids)

    def _choices(
        self,
        body: ChatBody | CompletionBody,
        prompts: list["array[int]"],
        salt: str,
        grammar: str,
        context: int,
        asked: int | None,
    ) -> list[Choice]:
        vocabulary, is_chat = self._vocabulary, isinstance(body, ChatBody)
        default = context if is_chat else max(_COMPLETION_DEFAULT_TOKENS, body.min_tokens)
        vocabulary.check_ids(body.stop_token_ids, "stop_token_ids")
        vocabulary.check_ids(list(body.logit_bias), "logit_bias")
        for name in ("min_tokens", "ignore_eos"):
            if grammar and getattr(body, name):
                raise ApiError(400, f"{name} cannot be used with a schema, which decides the end", param=name)
        if body.n * len(prompts) * len(grammar) > _MOST_GRAMMAR_CHARACTERS:
            raise ApiError(
                400, f"n times the schemas must be at most {_MOST_GRAMMAR_CHARACTERS >> 20} MiB", param="n"
            )

        choices: list[Choice] = []
        for prompt in prompts:
            max_tokens = asked or min(default, context - len(prompt))
            if body.min_tokens > max_tokens:
                raise ApiError(
                    400, f"min_tokens must be at most max_tokens, {max_tokens}", param="min_tokens"
                )
            for repeat in range(body.n):
                sampling = _sampling(body, vocabulary, max_tokens, repeat)
                detokenizer = Detokenizer(vocabulary.decode, () if is_chat else prompt, vocabulary.fixed_text)
                stops = StopScanner(body.stop)
                choice = Choice(
                    prompt, sampling, salt, index=len(choices), detokenizer=detokenizer, stops=stops
                )
                choice.stands_for_prompt, choice.grammar = repeat == 0, grammar
                choices.append(choice)
        return choices


def _check_total(choices: int, prompt_tokens: int) -> None:
    if choices * prompt_tokens > _MOST_PROMPT_TOKENS:
        raise ApiError(400, f"n times the prompt tokens must be at most {_MOST_PROMPT_TOKENS}", param="n")


def _check_length(prompt_tokens: int, max_tokens: int | None, context: int, param: str) -> None:
    if prompt_tokens == 0:
        raise ApiError(400, "the prompt is empty", param=param)
    if prompt_tokens + (max_tokens or 1) > context:
        answer = (
            f"max_tokens asks for {max_tokens} more" if max_tokens else "an answer needs at least one more"
        )
        raise Overflow(
            context,
            f"the prompt has {prompt_tokens} and {answer}",
            tokens=prompt_tokens,
            param=param if prompt_tokens >= context else "max_tokens",
        )


def _sampling(
    body: ChatBody | CompletionBody, vocabulary: Vocabulary, max_tokens: int, repeat: int
) -> Sampling:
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
        logit_bias=tuple(body.logit_bias.items()),
        logprobs=body.output_logprobs,
        stop_token_ids=tuple(
            sorted({*body.stop_token_ids, *(() if body.ignore_eos else vocabulary.end_ids)})
        ),
    )
