"""`transom bench`: load for any OpenAI-compatible server."""

import asyncio
import secrets
import signal
import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import httpx
import msgspec

from transom.errors import SetupError
from transom_cli.bench.conversations import as_words, make_conversations
from transom_cli.bench.output import progress_bar, publish
from transom_cli.bench.settings import API_PATHS, ConversationSettings, LoadSettings, OutputSettings, Target
from transom_cli.bench.summary import Outcome, Summary, measured, summarise
from transom_cli.bench.traces import read_trace
from transom_cli.bench.workload import Call, Workload

_MOST_RETRY_SECONDS = 60
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


class _Failure(Exception):
    pass


def run_bench(
    trace: Sequence[Path],
    target: Target,
    load: LoadSettings,
    made_up: ConversationSettings,
    output: OutputSettings,
) -> int:
    seed = secrets.randbits(32) if target.seed is None else target.seed
    api = target.api if target.api != "auto" else "completions" if trace else "chat"
    sessions = read_trace(trace) if trace else make_conversations(made_up)
    workload = Workload(sessions, load, seed, feeds_back=not trace and api == "chat")
    bench = _Bench(workload, target, api, None if trace else workload.scaled(made_up.system_tokens))
    with progress_bar(workload) as show_progress:
        finished = asyncio.run(bench.run(show_progress))
    summary: Summary = {"simulated": False, "model": bench.model, "seed": seed, "interrupted": not finished}
    summary |= {"load": asdict(load)} | summarise(bench.outcomes, workload, bench.ended_at)
    title = f"{bench.model!r}, measured{'' if finished else ' until interrupted'}"
    publish(title, summary, {}, measured(bench.outcomes, workload), output)
    return 130 if not finished else int(bool(summary["failed"]) or not summary["requests"])


class _Bench:
    def __init__(self, workload: Workload, target: Target, api: str, system_tokens: int | None) -> None:
        """With `system_tokens`, a chat's turns are messages that the server's answers go between."""
        self.outcomes: list[Outcome] = []
        self.model, self.ended_at = target.served_model_name, 0.0
        self._workload, self._target, self._api, self._system_tokens = workload, target, api, system_tokens
        self._tls = ssl.create_default_context()
        self._began = 0.0
        self._over = asyncio.Event()

    async def run(self, show_progress: Callable[[int, float], None]) -> bool:
        """Return whether it ran to its end."""
        await self._choose_model()
        self._began, self._show_progress = time.perf_counter(), show_progress
        lanes = asyncio.gather(*map(self._run_lane, self._workload.lanes()))
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, lanes.cancel)
        try:
            await lanes
        except asyncio.CancelledError:
            return False
        return True

    def _now(self) -> float:
        return time.perf_counter() - self._began

    def _client(self) -> httpx.AsyncClient:
        """One for each lane, since httpx's pool slows down with many connections."""
        timeout = httpx.Timeout(self._target.timeout, connect=10)
        return httpx.AsyncClient(
            base_url=self._target.base_url,
            headers={"content-type": "application/json"} | self._target.headers,
            timeout=timeout,
            verify=self._tls,
            trust_env=self._target.may_use_proxy,
        )

    async def _choose_model(self) -> None:
        try:
            async with self._client() as client:
                response = await client.get("models", timeout=30)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise SetupError(f"cannot talk to {self._target.base_url}: {error!r}") from error
        cards = []
        with suppress(ValueError, KeyError, TypeError):
            cards = [card for card in response.json()["data"] if self.model in (None, card["id"])]
        if cards:
            self.model = cards[0]["id"]
            if isinstance(context := cards[0].get("max_model_len"), int):
                self._workload.check_fits(context)
        elif response.status_code in (401, 403):
            raise SetupError(f"{response.url} answered {response.status_code}; check --api-key")
        elif self.model is None:
            raise SetupError(f"{response.url} lists no model; check --url, or give --served-model-name")

    async def _run_lane(self, calls: Iterator[Call]) -> None:
        workload, client = self._workload, None
        messages: list[dict[str, str]] = []
        said = 0
        try:
            for call in calls:
                if self._now() + call.pause >= workload.ends_at:
                    return
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._over.wait(), call.pause)
                if not workload.admit(self._now()):
                    return
                if workload.exhausted:
                    self._over.set()
                tokens = workload.tokens(call).tolist()
                if call.opens or self._system_tokens is None:
                    said = min(self._system_tokens or 0, len(tokens) - 1)
                    messages = [{"role": "system", "content": as_words(tokens[:said])}] if said else []
                if self._api == "chat":
                    messages.append({"role": "user", "content": as_words(tokens[said:])})
                    said = len(tokens)
                prompt = {"messages": messages} if self._api == "chat" else {"prompt": tokens}
                client = client or self._client()
                answer = await self._call(client, prompt, len(tokens), workload.scaled(call.turn.output))
                messages.append({"role": "assistant", "content": answer})
        finally:
            if client:
                await client.aclose()

    async def _call(self, client: httpx.AsyncClient, prompt: dict[str, Any], length: int, output: int) -> str:
        body = {"model": self.model, **prompt, "max_tokens": output, "temperature": 0, "stream": True}
        body["stream_options"] = {"include_usage": True}
        content = msgspec.json.encode(body if self._target.allow_eos else body | {"ignore_eos": True})
        outcome, pieces, retry_after = Outcome(self._now(), length), list[str](), "1"
        try:
            async with (
                asyncio.timeout(self._target.timeout),
                client.stream("POST", API_PATHS[self._api], content=content) as response,
            ):
                retry_after = response.headers.get("retry-after", retry_after)
                await self._read_stream(response, outcome, pieces)
        except (TimeoutError, httpx.ReadTimeout):
            outcome.error = f"no whole answer within {self._target.timeout:g} s"
        except httpx.HTTPError as error:
            outcome.error = repr(error)
        except (msgspec.DecodeError, AttributeError, TypeError, ValueError):
            outcome.error = "the stream is not in OpenAI's format"
        except _Failure as error:
            outcome.error = str(error)[:300]
        self.outcomes.append(outcome)
        self.ended_at = self._now()
        self._show_progress(len(self.outcomes), self.ended_at)
        if outcome.error:
            wait = min(int(retry_after), _MOST_RETRY_SECONDS) if retry_after.isdecimal() else 1
            await asyncio.sleep(min(wait, self._workload.ends_at - self._now()))
        return "".join(pieces)

    async def _read_stream(self, response: httpx.Response, outcome: Outcome, pieces: list[str]) -> None:
        if not response.is_success:
            await response.aread()
            with suppress(ValueError, KeyError, TypeError):
                raise _Failure(f"{response.status_code}: {response.json()['error']['message']}")
            raise _Failure(f"{response.status_code}: {response.text}")
        finished = False
        async for line in _lines(response):
            if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                continue
            event = msgspec.json.decode(data)
            if error := event.get("error"):
                raise _Failure(error.get("message") if isinstance(error, dict) else error)
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {}
                finished |= bool(choice.get("finish_reason"))
                pieces.append(choice.get("text") or delta.get("content") or "")
                # A chunk that only announces the role is no token.
                if pieces[-1] or any(map(delta.get, _TEXT_FIELDS)) or (finished and not outcome.arrivals):
                    outcome.arrivals.append(self._now())
            _note_usage(event, outcome)
        if not finished:
            raise _Failure("the stream ended before its answer did")
        outcome.output_tokens = outcome.output_tokens or len(outcome.arrivals)


async def _lines(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's own also splits at Unicode's line separators, which may stand inside JSON strings."""
    rest = b""
    async for data in response.aiter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            yield line
    yield rest


def _note_usage(event: dict[str, Any], outcome: Outcome) -> None:
    if usage := event.get("usage"):
        outcome.prompt_tokens = int(usage.get("prompt_tokens") or outcome.prompt_tokens)
        outcome.output_tokens = int(usage.get("completion_tokens") or 0)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        outcome.cached_tokens = None if cached is None else int(cached)
    outcome.report.update(event.get("kv_report") or {})
