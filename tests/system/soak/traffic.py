"""A fixed set of text, tool and media requests, and clients that send them at random."""

import base64
import io
import json
import random
import time
import wave
from collections import Counter

import httpx

from tests.system.cluster.load import picture

HANG_SECONDS = 120
_WORDS = ["window", "page", "lease", "rank", "tier", "한", "🙂"]
_ARGUMENTS = {
    "mood": {"enum": ["good", "bad"]},
    "sure": {"type": "boolean"},
    "tag": {"type": "string", "maxLength": 24},
}
_SCHEMA = {
    "type": "object",
    "properties": _ARGUMENTS,
    "required": [*_ARGUMENTS],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "rate", "parameters": _SCHEMA, "strict": True}}]
# Each request has a connection of its own, as through a load balancer.
_HTTP = httpx.Client(timeout=HANG_SECONDS, limits=httpx.Limits(max_keepalive_connections=0), trust_env=False)


class Failed(Exception):
    pass


def _sound(rng):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(rng.randbytes(16000))
    return {
        "type": "input_audio",
        "input_audio": {"format": "wav", "data": base64.b64encode(file.getvalue()).decode()},
    }


def make_request(number):
    rng, kind = random.Random(number), ("text", "text", "text", "tool", "picture", "sound")[number % 6]
    system = " ".join(random.Random(number % 4).choices(_WORDS, k=40))
    content = [{"type": "text", "text": " ".join(rng.choices(_WORDS, k=rng.choice([2, 20, 150])))}]
    content += {"picture": [picture(number)], "sound": [_sound(rng)]}.get(kind, [])
    body = {
        "messages": [{"role": "system", "content": system}, {"role": "user", "content": content}],
        "max_tokens": rng.choice([8, 60, 200]),
        "temperature": rng.choice([0, 1]),
        "seed": number,
        "stream": True,
        "return_token_ids": True,
    }
    return body | (
        {"tools": _TOOLS, "tool_choice": "required", "max_tokens": 200}
        if kind == "tool"
        else {"ignore_eos": True}
    )


def ask(url, body, leave_after=None):
    """The answer's tokens, or with `leave_after`, at least that many of them."""
    tokens, deadline = [], time.monotonic() + HANG_SECONDS
    with _HTTP.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
        if response.is_error:
            raise Failed(response.read().decode())
        for line in filter(None, response.iter_lines()):
            if line == "data: [DONE]":
                return tokens
            chunk = {} if line.startswith(":") else json.loads(line.removeprefix("data: "))
            if "error" in chunk or time.monotonic() > deadline:
                raise Failed(chunk.get("error", "it took too long"))
            tokens += chunk["choices"][0]["token_ids"] if chunk else []
            if leave_after and len(tokens) >= leave_after:
                return tokens
    raise Failed("the stream ended early")


class Traffic:
    def __init__(self, routers, count):
        self.routers, self._requests = list(routers), list(map(make_request, range(count)))
        self._expected = [ask(routers[0].url, body) for body in self._requests]
        self.outcomes, self.faults = Counter(), []

    def keep_asking(self, seed, stop):
        rng = random.Random(seed)
        while not stop.is_set():
            number, router = rng.randrange(len(self._requests)), rng.choice(self.routers)
            salt, leave_after = (
                rng.choice(["", "", str(rng.random())]),
                rng.choice([None] * 5 + [rng.randrange(1, 30)]),
            )
            expected, kills = self._expected[number], router.kills
            try:
                tokens = ask(router.url, self._requests[number] | {"cache_salt": salt}, leave_after)
            except (Failed, httpx.HTTPError) as error:
                if router.kills > kills and not isinstance(error, Failed | httpx.TimeoutException):
                    self.outcomes["failed with their router"] += 1
                else:
                    self.faults.append(f"{time.strftime('%X')} request {number} failed: {error!r}")
            else:
                self.outcomes["cancelled" if leave_after else "whole"] += 1
                if tokens != (expected[: len(tokens)] if leave_after else expected):
                    self.faults.append(f"{time.strftime('%X')} request {number} got a wrong token")
