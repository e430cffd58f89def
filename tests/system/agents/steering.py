"""A proxy that adds the puppet's sampling fields to each request, and keeps what passed through."""

import json
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.system.agents.puppet import CONTEXT

_HOP_HEADERS = {"host", "connection", "content-length", "transfer-encoding", "accept-encoding"}


@dataclass
class Exchange:
    headers: dict
    body: dict
    answer: str

    @property
    def history(self):
        return json.dumps(self.body.get("messages") or self.body["input"], ensure_ascii=False)

    @property
    def tokens(self):
        """How many of the prompt were cached, and how many it had, from any of the three APIs."""
        usage = {}
        for line in self.answer.splitlines():
            event = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
            usage |= (event.get("response") or event.get("message") or event).get("usage") or {}
        if "cache_read_input_tokens" in usage:
            cached = usage["cache_read_input_tokens"]
            return cached, cached + usage["input_tokens"] + (usage.get("cache_creation_input_tokens") or 0)
        name = "prompt_tokens" if "prompt_tokens" in usage else "input_tokens"
        return usage[f"{name}_details"]["cached_tokens"], usage[name]

    @property
    def overflowed(self):
        phrases = (f"> {CONTEXT} maximum", f"maximum context length is {CONTEXT}", '"interrupted"')
        return any(phrase in self.answer for phrase in phrases)


class Steering(ThreadingHTTPServer):
    def __init__(self, upstream, puppet):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.upstream, self.puppet = f"http://127.0.0.1:{self.server_port}", upstream, puppet
        self.calls, self.exchanges = [], []

    def steer(self, path, body):
        """A request without tools, such as one for a title, takes no call from the script."""
        call = self.calls.pop(0) if self.calls and body.get("tools") else None
        thinks = "/messages" not in path or body.get("thinking", {}).get("type", "disabled") != "disabled"
        return body | self.puppet.fields(call, thinks=thinks)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(self._ask())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "count_tokens" in self.path:
            self._reply(self._ask(body))
            return
        answer = self._ask(self.server.steer(self.path, body))
        self.server.exchanges.append(Exchange(dict(self.headers), body, answer.text))
        self._reply(answer)

    def log_message(self, *_):
        pass

    def _ask(self, body=None):
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _HOP_HEADERS}
        url = self.server.upstream + self.path
        return httpx.request(self.command, url, headers=headers, json=body, timeout=240, trust_env=False)

    def _reply(self, answer):
        self.send_response_only(answer.status_code)
        for name, value in answer.headers.items():
            if name not in _HOP_HEADERS:
                self.send_header(name, value)
        self.send_header("content-length", str(len(answer.content)))
        self.end_headers()
        self.wfile.write(answer.content)
