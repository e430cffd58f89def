"""A web server of the test's own, and parts of messages."""

import threading
from base64 import b64encode
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, dict(self.headers)))
        answer = self.server.files.get(self.path, (404, {}, []))
        status, headers, chunks = (200, {}, [answer]) if isinstance(answer, bytes) else answer
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):
            for chunk in chunks:
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass


class _Site(ThreadingHTTPServer):
    request_queue_size = 256

    def add(self, answer):
        """`answer` is bytes, or a status, headers and chunks. Returns a new URL."""
        self.files[path := f"/{len(self.files)}"] = answer
        return "http://{}:{}".format(*self.server_address) + path


@contextmanager
def site(host="127.0.0.1"):
    with _Site((host, 0), _Handler) as server:
        server.files, server.seen = {}, []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def text(words):
    return {"type": "text", "text": words}


def part(kind, source, **fields):
    url = (
        source
        if isinstance(source, str)
        else f"data:application/octet-stream;base64,{b64encode(source).decode()}"
    )
    if kind == "audio":
        return {"type": "input_audio", "input_audio": {"data": url}}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}, **fields}
