"""`transom chat`: a conversation in the terminal."""

import json
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

import httpx
from rich.console import Console

from transom_cli.bench.settings import Target

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not drive the terminal
_notes = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)


class _Refused(Exception):
    pass


def converse(target: Target, system: str | None, message: str | None, options: Mapping[str, object]) -> int:
    base, timeout = target.base_url, httpx.Timeout(target.timeout, connect=5)
    history = [{"role": "system", "content": system}] if system else []
    interactive = message is None and sys.stdin.isatty()
    try:
        with httpx.Client(
            base_url=base, headers=target.headers, timeout=timeout, trust_env=target.may_use_proxy
        ) as client:
            model = _checked(client.get("models")).json()["data"][0]["id"]
            if interactive:
                _notes.print(
                    f"Chatting with {model}. Ctrl-C stops an answer, and Ctrl-D leaves.", style="dim"
                )
            for turn in _turns(interactive) if message is None else [message]:
                messages = [*history, {"role": "user", "content": turn}]
                try:
                    answer = _stream_answer(client, {"model": model, "messages": messages, **options})
                except _Refused as error:
                    if not interactive:
                        raise
                    _notes.print(error, style="red")
                else:
                    history = [*messages, answer]
    except _Refused as error:
        _notes.print(f"transom: {error}", style="red")
        return 1
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        _notes.print(f"transom: cannot talk to {base} ({error}). Is 'transom serve' running?", style="red")
        return 1
    return 0


def _turns(interactive: bool) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing)
    with suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").strip():
                yield line


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_error:
        try:
            raise _Refused(json.loads(response.read())["error"]["message"])
        except (ValueError, KeyError, TypeError):
            raise _Refused(f"{response.url} answered {response.status_code}") from None
    return response


def _stream_answer(client: httpx.Client, body: Mapping[str, object]) -> dict[str, str]:
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    answer, reasoning, summary, began = "", "", "interrupted", time.monotonic()
    with suppress(KeyboardInterrupt), client.stream("POST", "chat/completions", json=body) as response:
        for line in _checked(response).iter_lines():
            if not line.startswith("data: {"):
                continue
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                print()
                raise _Refused(event["error"]["message"])
            for choice in event["choices"]:
                if thought := choice["delta"].get("reasoning_content"):
                    reasoning += thought
                    _notes.print(_CONTROL_CHARACTERS.sub("", thought), end="", style="dim", emoji=False)
                elif reasoning and not answer and choice["delta"].get("content"):
                    _notes.print()
                answer += (text := choice["delta"].get("content") or "")
                print(_CONTROL_CHARACTERS.sub("", text), end="", flush=True)
            if usage := event.get("usage"):
                cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
                summary = f"{usage['prompt_tokens']} prompt tokens, {cached} cached; "
                summary += f"{usage['completion_tokens']} generated in {time.monotonic() - began:.1f} s"
    print(flush=True)
    _notes.print(summary, style="dim")
    return {"role": "assistant", "content": answer} | ({"reasoning_content": reasoning} if reasoning else {})
