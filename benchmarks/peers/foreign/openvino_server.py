"""Streamed /v1/completions around OpenVINO GenAI's ContinuousBatchingPipeline, whose package has no server.

One thread takes the waiting requests, runs a step and writes its tokens, so nothing competes with a step.
"""

import argparse
import itertools
import json
import select
import socket
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


@dataclass
class Stream:
    handle: Any
    connection: socket.socket
    decoder: DecodeStream = field(default_factory=lambda: DecodeStream(skip_special_tokens=True))
    tokens: int = 0

    def send(self, **event: object) -> None:
        self.connection.sendall(f"data: {json.dumps(event)}\n\n".encode())

    def forward(self, tokenizer: Tokenizer) -> bool:
        """Send what is new, and return whether more will come."""
        while self.handle.can_read():
            for output in self.handle.read().values():
                self.tokens += len(output.generated_ids)
                pieces = [self.decoder.step(tokenizer, token) or "" for token in output.generated_ids]
                self.send(choices=[{"text": "".join(pieces)}])
        if self.handle.get_status() == genai.GenerationStatus.RUNNING:
            return True
        self.send(choices=[], usage={"completion_tokens": self.tokens})
        self.connection.close()
        return False


class Handler(BaseHTTPRequestHandler):
    server: "Server"
    disable_nagle_algorithm = True
    timeout = 60

    def do_GET(self) -> None:
        self.send_response_only(200)
        self.end_headers()

    def do_POST(self) -> None:
        self.server.add(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.connection)
        self.do_GET()


class Server(HTTPServer):
    request_queue_size = 256

    def __init__(self, options: argparse.Namespace) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = options.kv_gib
        scheduler.max_num_batched_tokens = options.batch_tokens
        scheduler.enable_prefix_caching = options.prefix_caching
        properties: dict[str, Any] = dict(pair.split("=", 1) for pair in options.property)
        properties["KV_CACHE_PRECISION"] = options.kv_type
        properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = options.activation_group
        self.drafting = {}
        if options.drafts:
            properties["prompt_lookup"] = True
            self.drafting = {"num_assistant_tokens": options.drafts, "max_ngram_size": options.ngram}
        self.pipeline = genai.ContinuousBatchingPipeline(options.model, scheduler, "CPU", properties)
        self.tokenizer = Tokenizer.from_file(f"{options.model}/tokenizer.json")
        self.streams: list[Stream] = []
        self.ids = itertools.count()
        super().__init__((options.host, options.port), Handler)

    def add(self, body: dict[str, Any], connection: socket.socket) -> None:
        config = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True, **self.drafting)
        if body["temperature"]:
            config.do_sample, config.temperature = True, body["temperature"]
            config.top_k = body.get("top_k", config.top_k)
        prompt = openvino.Tensor(np.array([self.tokenizer.encode(body["prompt"]).ids], np.int64))
        self.streams.append(Stream(self.pipeline.add_request(next(self.ids), prompt, config), connection))

    def shutdown_request(self, request: Any) -> None:
        if not any(stream.connection is request for stream in self.streams):
            super().shutdown_request(request)

    def run(self) -> None:
        while True:
            while not self.streams or select.select([self], [], [], 0)[0]:
                self.handle_request()
            self.pipeline.step()
            self.streams = [stream for stream in self.streams if stream.forward(self.tokenizer)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--kv-gib", type=int, required=True)
    parser.add_argument("--kv-type", required=True)
    parser.add_argument("--activation-group", required=True, help="values for each 8-bit scale, or 0")
    parser.add_argument("--batch-tokens", type=int, default=256)
    parser.add_argument("--prefix-caching", action="store_true")
    parser.add_argument("--drafts", type=int, default=0, help="tokens for each prompt lookup")
    parser.add_argument("--ngram", type=int, default=3, help="the longest match that a lookup tries")
    parser.add_argument("--property", action="append", default=[], help="NAME=VALUE, for the CPU plugin")
    Server(parser.parse_args()).run()
