"""Turns a router's submissions into requests, and says which of them a scheduler must refuse."""

from array import array
from collections import OrderedDict

import numpy as np

from transom.kv.keys import root_key
from transom.kv.layout import KVLayout
from transom.scheduler.embeddings import Embeddings
from transom.scheduler.request import Request
from transom.settings.limits import SchedulerConfig
from transom.wire.media import media_marks
from transom.wire.messages import FailureKind, Generate, Prefill, Ticket

_REMEMBERED_TICKETS = 16384


class Intake:
    def __init__(self, config: SchedulerConfig, layout: KVLayout, embeddings: Embeddings) -> None:
        self.requests: dict[Ticket, Request] = {}
        self._ended: OrderedDict[Ticket, None] = OrderedDict()
        self._config, self._layout, self._embeddings = config, layout, embeddings

    def register(self, client: str, command: Generate | Prefill, now: float) -> Request | None:
        """None for a repeat, and for a submission that was aborted before it came."""
        if command.ticket in self.requests or command.ticket in self._ended:
            return None
        tokens, root = array("I", command.tokens), root_key(self._config.kv_format, command.salt)
        sampling, generated = (
            (command.sampling, command.generated) if isinstance(command, Generate) else (None, 0)
        )
        layout, prompt_length = self._layout, len(tokens) - generated
        request = Request(command.ticket, client, tokens, root, layout, sampling, prompt_length, now)
        request.media, request.marks = command.media, media_marks(command.media, layout.page_size)
        self.requests[request.ticket] = request
        return request

    def refusal(self, request: Request, command: Generate | Prefill) -> tuple[FailureKind, str] | None:
        config = self._config
        if command.domain != config.domain:
            return "lost", f"this worker has no cache domain {command.domain}"
        if not command.tokens or np.frombuffer(command.tokens, np.uint32).max() >= config.vocab_size:
            return "invalid", f"the prompt needs token ids from 0 to {config.vocab_size - 1}"
        if (needed := request.goal + 1) > config.max_context:
            return "invalid", f"the request needs {needed} tokens of context, over {config.max_context}"
        if not all(map(self._embeddings.can_hold, request.media)):
            return "invalid", "the worker has no room for such embeddings"
        if len(self.requests) > config.max_running + config.max_waiting:
            return "overloaded", f"{config.max_waiting} requests are already waiting"
        return None

    def remember_ended(self, ticket: Ticket) -> None:
        self._ended[ticket] = None
        if len(self._ended) > _REMEMBERED_TICKETS:
            self._ended.popitem(last=False)
