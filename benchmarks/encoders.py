"""Embedding cache hits of four encoders with a cache each, as on four machines: hashing against round robin.

python -m benchmarks.encoders. Pictures are drawn by Zipf's law, and each has new text before it, so that no
KV is reused. Round robin takes turns among four routers that each know one encoder.
"""

import argparse
import io
import os
import random
import secrets
import subprocess
import sys
import tempfile
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.stack import Stack, free_port, wait_for
from transom.families import read_spec
from transom_cli.checkpoint.settings import CheckpointSettings
from transom_cli.checkpoint.write import write_checkpoint

_ENCODERS, _SIDE, _PICTURE_TOKENS = 4, 128, 16
_BLOCK_BYTES = 4096


def picture(seed: int) -> str:
    file = io.BytesIO()
    Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48)).resize((_SIDE, _SIDE)).save(file, "PNG")
    return f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"


def start(running: ExitStack, role: str, model: Path, *flags: str) -> str:
    command = [
        sys.executable,
        "-m",
        "transom_cli",
        role,
        str(model),
        f"--port={(port := free_port())}",
        *flags,
    ]
    process = running.enter_context(subprocess.Popen([*command, "--log-level=warning"]))
    running.callback(process.terminate)
    return f"http://127.0.0.1:{port}"


def knows_all(client: httpx.Client, router: str) -> bool:
    with suppress(httpx.TransportError):
        return all(worker["ready"] for worker in client.get(f"{router}/status").json()["workers"])
    return False


def hits(client: httpx.Client, encoder: str) -> float:
    samples = (
        s
        for family in text_string_to_metric_families(client.get(f"{encoder}/metrics").text)
        for s in family.samples
    )
    return sum(s.value for s in samples if s.name.endswith("_total") and s.labels.get("result") == "hit")


def measure(stack: Stack, policy: str, drawn: list[int], cache_bytes: int, concurrency: int) -> float:
    model, client = Path(stack.model), stack.http
    workers = [f"--{worker['role']}-url={worker['url']}" for worker in stack.workers()]
    with ExitStack() as running:
        caches = Path(running.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        cache_size = f"--embedding-cache-size={cache_bytes}"
        encoders = [
            start(
                running, "encoder", model, "--threads=1", f"--embedding-cache={caches / str(i)}", cache_size
            )
            for i in range(_ENCODERS)
        ]
        groups = [encoders] if policy == "hashing" else [[encoder] for encoder in encoders]
        routers = [
            start(running, "router", model, *workers, *(f"--encoder-url={url}" for url in group))
            for group in groups
        ]
        wait_for(lambda: all(knows_all(client, router) for router in routers), 300)

        def ask(number: int, seed: int) -> None:
            content = [
                {"type": "text", "text": f"{number} {policy}"},
                {"type": "image_url", "image_url": {"url": picture(seed)}},
            ]
            body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
            client.post(f"{routers[number % len(routers)]}/v1/chat/completions", json=body).raise_for_status()

        with ThreadPoolExecutor(concurrency) as threads:
            list(threads.map(ask, range(len(drawn)), drawn))
        return sum(hits(client, encoder) for encoder in encoders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"pictures": 1000, "cached": 100, "requests": 3000, "concurrency": 8}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--skew", type=float, default=0.8, help="Zipf's exponent")
    options = parser.parse_args()
    weights = [rank**-options.skew for rank in range(1, options.pictures + 1)]
    drawn = random.Random(0).choices(range(options.pictures), weights, k=options.requests)
    os.environ["TRANSOM_INTERNAL_SECRET"] = secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), CheckpointSettings())
        entry_bytes = _PICTURE_TOKENS * read_spec(Path(folder)).hidden_size * 4 + _BLOCK_BYTES
        with Stack(folder, "--encoder=0", "--device=cpu", "--store=none", "--mtp=0") as stack:
            found = {
                policy: measure(stack, policy, drawn, options.cached * entry_bytes, options.concurrency)
                for policy in ("hashing", "round robin")
            }
    print(f"{len(drawn)} requests for {len(set(drawn))} pictures; each cache holds {options.cached}")
    for policy, count in found.items():
        print(f"{policy:12} {count:5.0f} hits  {count / len(drawn):.1%}")
    print(f"hashing gives {found['hashing'] / found['round robin'] - 1:+.0%}")


if __name__ == "__main__":
    main()
