"""What a router does for others while many large bodies come at once."""

import json
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.stack import Stack

_WORDS = "It was the best of times, it was the worst of times. "


def text(size: int) -> str:
    return (_WORDS * (size // len(_WORDS) + 1))[:size]


@dataclass(frozen=True)
class Flood:
    clients: int
    build: Callable[[], dict[str, Any]]
    patience: float = 600  # seconds, after which a client leaves
    path: str = "/v1/completions"


FLOODS = {
    "100 x 1,750,000 ids": Flood(100, lambda: {"prompt": [7] * 1_750_000}, patience=10),
    "20 x 1 MiB of text": Flood(20, lambda: {"prompt": text(1 << 20)}),
    "300 x 5 MiB of text": Flood(300, lambda: {"prompt": text(5 << 20)}),
}


@dataclass(frozen=True)
class Effect:
    """The worst of each, from the flood's start until the router has nothing left of it."""

    health_seconds: float
    request_seconds: float
    stream_gap_seconds: float
    router_bytes: int
    seconds: float
    statuses: Counter[str]


def post(url: str, path: str, body: bytes, patience: float) -> str:
    """Give the status. An HTTP client would take more of the cores than the router does."""
    address, deadline = httpx.URL(url), time.monotonic() + patience
    with socket.create_connection((address.host, address.port), patience) as client, suppress(TimeoutError):
        client.sendall(f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n".encode())
        client.sendall(body)
        client.settimeout(max(0.001, deadline - time.monotonic()))
        return client.recv(4096)[9:12].decode()
    return "left"


def measure(stack: Stack, flood: Flood) -> Effect:
    body, router, ended = json.dumps(flood.build()).encode(), _router_of(stack), threading.Event()
    small = {"prompt": "Hi", "max_tokens": 1}
    Path(f"/proc/{router.pid}/clear_refs").write_text("5")  # forgets the peak

    def slowest(ask: Callable[[], httpx.Response]) -> float:
        times = [0.0]
        while not ended.wait(0.05):
            began = time.perf_counter()
            ask().raise_for_status()
            times.append(time.perf_counter() - began)
        return max(times)

    def longest_gap() -> float:
        longest, endless = 0.0, small | {"max_tokens": 20_000, "ignore_eos": True, "stream": True}
        while not ended.is_set():
            last = time.perf_counter()
            with stack.http.stream("POST", "/v1/completions", json=endless) as response:
                for _ in response.raise_for_status().iter_raw():
                    longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
                    if ended.is_set():
                        break
        return longest

    with ThreadPoolExecutor(3 + flood.clients) as threads:
        health = threads.submit(slowest, lambda: stack.http.get("/health"))
        request = threads.submit(slowest, lambda: stack.http.post("/v1/completions", json=small))
        gap, began = threads.submit(longest_gap), time.perf_counter()
        try:
            sent = threads.map(
                lambda _: post(stack.url, flood.path, body, flood.patience), range(flood.clients)
            )
            statuses, seconds = Counter(sent), time.perf_counter() - began
            time.sleep(2)  # work may go on after its clients have left
        finally:
            ended.set()
    peak = sum(map(_peak_bytes, [router, *router.children(recursive=True)]))
    return Effect(health.result(), request.result(), gap.result(), peak, seconds, statuses)


def _router_of(stack: Stack) -> psutil.Process:
    port = httpx.URL(stack.url).port
    return next(
        process
        for process in stack.processes()
        if any(each.status == "LISTEN" and each.laddr.port == port for each in process.net_connections())
    )


def _peak_bytes(process: psutil.Process) -> int:
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(kibibytes) << 10
