"""One API request's time on the workers."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from functools import partial

from transom.wire.messages import Abort, Failed, Generate, Started, Ticket, Tokens, peer_address
from transom_router.choice import Choice, Delta
from transom_router.errors import ApiError
from transom_router.fleet import Fleet, Update, Worker
from transom_router.metrics import Metrics

_FAILURES = {
    "invalid": (400, "invalid_value"),
    "overloaded": (429, "overloaded"),
    "lost": (503, "worker_lost"),
}


class Generation:
    """Tokens are turned into text on arrival, so a stop string ends the work however slow the client is."""

    def __init__(self, choices: list[Choice], fleet: Fleet, metrics: Metrics, arrived: float) -> None:
        self.id = secrets.token_hex(12)
        self.choices = choices
        self._fleet, self._metrics = fleet, metrics
        self._placed: dict[Choice, tuple[Worker, Ticket]] = {}
        self._last_token_at = dict.fromkeys(choices, arrived)
        self._deltas: list[Delta] = []  # bounded by the choices' max_tokens
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    async def run(self) -> AsyncGenerator[list[Delta], None]:
        """Yield whatever has arrived since the last time. Closing it aborts what is unfinished."""
        try:
            for choice in self.choices:
                self._submit(choice)
            while self._placed or self._changed.is_set():
                await self._changed.wait()
                self._changed.clear()
                deltas, self._deltas, error = self._deltas, [], self._error
                if deltas:
                    yield deltas
                if error:
                    raise error
        finally:
            for choice in list(self._placed):
                self._withdraw(choice, abort=True)

    def _submit(self, choice: Choice) -> None:
        decoder, prefiller = self._fleet.place()
        assert decoder.info and prefiller.info
        ticket = Ticket(f"{self.id}-{choice.index}", 0)
        choice.report.decode_worker, choice.report.prefill_worker = decoder.info.id, prefiller.info.id
        self._placed[choice] = decoder, ticket
        decoder.listeners[ticket] = partial(self._update, choice)
        address = peer_address(prefiller.info.id, prefiller.url)
        decoder.send(Generate(ticket, choice.prompt, choice.sampling, choice.salt, prefiller=address))

    def _update(self, choice: Choice, update: Update) -> None:
        match update:
            case Started(hit=hit):
                report = choice.report
                report.prefill_worker = report.prefill_worker if update.handed_over else None
                report.device_tokens, report.window_lost_tokens = hit.device_tokens, hit.window_lost_tokens
                report.transferred_bytes = update.transferred_bytes
                self._metrics.count_prompt(len(choice.prompt), report)
                return
            case Tokens(ids=ids, finish=finish):
                now, first = time.monotonic(), not choice.output
                delta = choice.extend(ids, finish)
                self._metrics.count_tokens(
                    len(delta.token_ids), now - self._last_token_at[choice], first=first
                )
                self._last_token_at[choice] = now
                self._deltas.append(delta)
                if delta.finish:
                    self._withdraw(choice, abort=finish is None)
            case Failed(kind=kind, reason=reason):
                status, code = _FAILURES[kind]
                self._error = ApiError(status, reason, code=code)
                self._withdraw(choice, abort=False)
        self._changed.set()

    def _withdraw(self, choice: Choice, *, abort: bool) -> None:
        decoder, ticket = self._placed.pop(choice)
        del decoder.listeners[ticket]
        if abort:
            decoder.send(Abort(ticket))
