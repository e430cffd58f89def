"""A Hugging Face hub on loopback, with one model whose branches a test moves."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "someone/model"


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs, self.after_download = {}, {}, lambda: None
        self.requests = []
        self.variables = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(cache)}
        self.variables |= {"HF_HUB_CACHE": str(cache / "hub"), "HF_HUB_OFFLINE": "0", "HF_TOKEN": "made-up"}
        self.variables |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def push(self, folder, changes=None):
        """A change to None removes the file."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
        files = {name: content for name, content in (files | (changes or {})).items() if content is not None}
        commit = hashlib.sha1(b"%d" % len(self.commits)).hexdigest()
        self.commits[commit], self.refs["main"] = files, commit
        return commit

    def fetch(self, call, **variables):
        """Evaluate a call of transom.hub in a new process, as the client reads variables once."""
        command = [sys.executable, "-c", f"from transom.hub import *; print({call})"]
        variables = os.environ | self.variables | variables
        return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, hub = unquote(urlsplit(self.path).path), self.server
        hub.requests.append(path)
        if path.startswith(f"/api/models/{MODEL}"):
            revision, name = re.sub(f"/api/models/{MODEL}(/revision/)?", "", path) or "main", None
        else:
            revision, _, name = path.removeprefix(f"/{MODEL}/resolve/").partition("/")
        commit = hub.refs.get(revision, revision)
        if (files := hub.commits.get(commit)) is None:
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif name is None:
            listing = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(listing).encode(), {})
        elif name not in files:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            if self.command == "GET":
                hub.after_download()
            etag = hashlib.sha256(files[name]).hexdigest()
            self.answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{etag}"'})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
